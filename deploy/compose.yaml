# Headrace on the CPU, with Prometheus and Grafana. Add compose.cuda.yaml for a GPU.
name: headrace

services:
  headrace:
    image: headrace:cpu
    build:
      context: ..
      dockerfile: deploy/Dockerfile.cpu
      args:
        TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
    command:
      - serve
      - ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      - --host=0.0.0.0
      - --log-format=json
      - --enable-log-requests
    environment:
      - HEADRACE_API_KEY=${HEADRACE_API_KEY:?choose a key for the server}
      - HF_TOKEN
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - ${MODELS:-models}:/models:ro
      - cache:/cache
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 35s # longer than --shutdown-timeout
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - from http.client import HTTPConnection as C; c = C("127.0.0.1", 8000); c.request("GET", "/health"); exit(c.getresponse().status != 200)
      interval: 10s
      timeout: 5s
      start_period: 30m

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    secrets: [api_key]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/headrace.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/headrace.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/headrace.json:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

secrets:
  api_key:
    environment: HEADRACE_API_KEY

volumes:
  cache:
  grafana:
  models:
  prometheus:
