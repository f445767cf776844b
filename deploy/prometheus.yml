global:
  scrape_interval: 5s

scrape_configs:
  - job_name: headrace
    authorization:
      credentials_file: /run/secrets/api_key
    static_configs:
      - targets: ["headrace:8000"]
