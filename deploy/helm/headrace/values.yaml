# Required: an image that you built from deploy/ and pushed, with its tag.
image: ""
imagePullSecrets: []

# Required: a name on the Hugging Face Hub, or a folder under /models.
model: ""
# More flags of `headrace serve`, such as ["--max-model-len=8192"].
args: []
env: []

replicas: 1
# Where no GPU is spare for a new pod: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}.
strategy: {}
# NVIDIA GPUs for each pod.
gpus: 0
resources: {}
nodeSelector: {}
tolerations: []
affinity: {}
podAnnotations: {}

# The name of a Secret whose entry `api-key` guards the server. Without one, it is open to the cluster.
apiKeySecret: ""

# PersistentVolumeClaims. The first is mounted read-only at /models. The second keeps compiled
# kernels and downloads, which each pod otherwise makes anew.
modelsClaim: ""
cacheClaim: ""

# How long a download and a load may take.
startupSeconds: 1800
# How long /health may fail. Headrace restarts a failed engine itself, so allow for a load.
recoverySeconds: 300
# A stopping pod serves as usual for this long, while load balancers learn of it ...
unlistSeconds: 5
# ... and then open requests have this long to finish.
drainSeconds: 60

service:
  type: ClusterIP
  port: 8000
  # Serves gRPC too, on this port.
  grpcPort: 0

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}
