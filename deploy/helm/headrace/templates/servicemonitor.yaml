{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "headrace.name" . }}
  labels: {{ merge (include "headrace.labels" . | fromYaml) .Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "headrace.labels" . | nindent 6 }}
  endpoints:
    - port: http
      {{- with .Values.apiKeySecret }}
      authorization:
        credentials: {name: {{ quote . }}, key: api-key}
      {{- end }}
{{- end }}
