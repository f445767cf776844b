apiVersion: v1
kind: Service
metadata:
  name: {{ include "headrace.name" . }}
  labels: {{- include "headrace.labels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "headrace.labels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
    {{- with .Values.service.grpcPort }}
    - {name: grpc, port: {{ . }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    {{- end }}
