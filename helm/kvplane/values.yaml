# With these values, one GPU node serves a small model, and one scheduler keeps the audit in SQLite.
# Every key that ends in "Secret" names a Secret that you create in the release's namespace.

fullnameOverride: ""
imagePullSecrets: []
# What the servers listen on. Give "::" where pods have only IPv6.
listenAddress: 0.0.0.0
# OpenShift chooses the ids itself: set the three to null there.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001

node:
  # An empty tag means the chart's appVersion.
  image: {repository: kvplane-node, tag: "", pullPolicy: IfNotPresent}
  # Not used under `autoscaling`.
  replicas: 1
  # A Hugging Face name, or a folder under /models. For a GGUF model, a name such as
  # owner/model-GGUF:Q4_K_M, or a file under /models.
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  # Key `token`, for a private or gated model.
  hubTokenSecret: ""
  # The volume at /models, such as {persistentVolumeClaim: {claimName: models}}. Downloads go there
  # too. By default it is an emptyDir, so each new pod downloads the model.
  modelVolume: {}
  # For each node. More than 1 sets --tensor-parallel-size. For none, see values-cpu.yaml.
  gpus: 1
  # cuda, cpu or reference. A node whose back end fails its self-check stops, and uses no other.
  kernels: cuda
  # Any other flag of `kvplane node`, such as {max-num-seqs: 128, log-format: json}.
  # {quantization: int8} quantises a 16-bit model, and {kv-cache-dtype: fp8} doubles the KV pool.
  flags: {}
  spool:
    # true: a StatefulSet, whose new pod ships the audit that the old one could not.
    # false: a Deployment, which needs no storage class, and loses that audit with the pod.
    persistent: true
    # Beyond this the audit records a gap. The volume has 1 GiB more.
    gibibytes: 8
    storageClass: ""
  # /dev/shm, through which the ranks of one node talk. It counts against the memory limit.
  sharedMemory: 2Gi
  # How long the download, the loading and the compiling of kernels may take.
  startupSeconds: 1800
  # How long a stopping node still takes requests, while routers learn that it is going.
  preStopSeconds: 10
  # How long it then has to finish them.
  shutdownTimeoutSeconds: 300
  # In an upgrade, and for the disruption budget.
  maxUnavailable: 10%
  # The one that clients call. With routers it leads to those.
  service: {type: ClusterIP, annotations: {}}
  resources:
    requests: {cpu: 3, memory: 12Gi}
  env: []
  # For files that `flags` name, such as a chat template.
  volumes: []
  volumeMounts: []
  # An account of your own, such as one that may read the model's bucket.
  serviceAccountName: ""
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""

# Nodes by role, behind routers: {prefill: {replicas: 2}, decode: {replicas: 6}}. If it names any of
# prefill, decode and both, only those run. A pool is `node`, with its own values over that:
# replicas, resources, maxUnavailable, the pod's labels and placement, the `flags` that size and
# queue, and the numbers of `autoscaling`.
pools: {}

# Routers place each request on a node, and resume it elsewhere if that node is lost. They take the
# nodes' place behind the Service and the gateway, with the same keys and certificate, and stop as
# node.preStopSeconds and node.shutdownTimeoutSeconds say.
router:
  enabled: false
  image: {repository: kvplane-router, tag: "", pullPolicy: IfNotPresent}
  # Not used under router.autoscaling.
  replicas: 2
  # Any other flag of `kvplane router`, such as {node-timeout: 5}. They go over those of node.flags
  # that a router has too, such as served-model-name. Only max-num-queued-reqs and scheduler-timeout,
  # which mean something else there, do not pass from nodes to routers.
  flags: {}
  # As node.spool.
  spool: {persistent: true, gibibytes: 2, storageClass: ""}
  # By CPU use, which needs the metrics server. A router relays its tokens on one core.
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 8, millicoresPerRouter: 600}
  maxUnavailable: 1
  resources:
    requests: {cpu: 1, memory: 2Gi}
  # These five are the nodes', unless they are set. A router reads the model's config and
  # tokenizer, and no weights.
  modelVolume: null
  env: null
  volumes: null
  volumeMounts: null
  serviceAccountName: null
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # By default the replicas prefer different machines.
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""

scheduler:
  image: {repository: kvplane-scheduler, tag: "", pullPolicy: IfNotPresent}
  # By default 1 with SQLite, which allows no more, and 2 with PostgreSQL.
  replicas: null
  # Any other flag of `kvplane scheduler`, such as {scheduling-policy: slo, audit-retention: 3d}.
  # The policy may be one that another package has added to the image: see docs/policies.md.
  # A change here or in `classes` restarts no node.
  flags: {}
  # Such as [{name: chat, priority: 0, ttft_s: 0.5, tpot_s: 0.03}]. By default the classes are
  # interactive, standard and batch.
  classes: []
  # How long a stopping replica still answers, while nodes see it leave DNS.
  preStopSeconds: 10
  maxUnavailable: 1
  resources:
    requests: {cpu: 1, memory: 512Mi}
    limits: {memory: 1Gi}
  # The migration gets these four too. A volume can hold the database's authority, for the URL's
  # sslrootcert.
  env: []
  volumes: []
  volumeMounts: []
  serviceAccountName: ""
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # By default the replicas prefer different machines.
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""

database:
  # It holds a postgresql:// URL under `urlKey`. Without it, the audit is in SQLite.
  urlSecret: ""
  urlKey: url
  # Run `kvplane db upgrade` on PostgreSQL before each install and upgrade.
  migrate: true
  # This volume outlives `helm uninstall`.
  sqlite: {size: 10Gi, storageClass: ""}

# A TLS Secret has tls.crt, tls.key and ca.crt, as cert-manager writes it. The processes read a
# changed Secret again by themselves.
security:
  # Key `keys.json`: the file of --api-key-file.
  apiKeysSecret: ""
  # Key `token`: what nodes and routers show to schedulers, and routers to nodes.
  schedulerTokenSecret: ""
  # On the ports of nodes and routers. `mutual` requires of clients a certificate that ca.crt signed.
  # Routers and nodes then show this one to nodes, so it must be valid for a client too.
  # `serverName` is the name in the certificate, by default that of the nodes' Service.
  nodeTls: {secret: "", mutual: false, serverName: ""}
  # On the schedulers' port. `clientSecret` holds the nodes' certificate, and makes TLS mutual.
  # `serverName` is by default the name of the schedulers' Service.
  schedulerTls: {secret: "", clientSecret: "", serverName: ""}
  # What `helm test` and Prometheus show to a node: an API key under `key`, with no newline at its
  # end, and a certificate.
  client: {keySecret: "", tlsSecret: ""}

tracing:
  # An OTLP collector, such as http://collector:4317.
  endpoint: ""
  protocol: grpc

# smg, in front of the nodes' gRPC ports. With routers, all that is said of nodes here is of them.
gateway:
  enabled: false
  image: {repository: kvplane-gateway, tag: "", pullPolicy: IfNotPresent}
  replicas: 2
  # Any other flag of `smg launch`, such as {policy: round_robin}. Where nodes have keys or mutual
  # TLS, smg traces only with {enable-trace: true}, which lets its clients name any tenant.
  flags: {}
  # Key `key`, with no newline at its end: what the gateway's own clients must send.
  apiKeySecret: ""
  tlsSecret: ""
  # smg shows a node neither key nor certificate, and speaks no TLS to it. So nodes that have keys
  # or mutual TLS must trust it by address: list the cluster's pod CIDRs, and enable networkPolicy.
  podCidrs: []
  maxUnavailable: 1
  service: {type: ClusterIP, annotations: {}}
  resources:
    requests: {cpu: 1, memory: 1Gi}
  env: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""

# It limits what comes in. Only nodes and routers reach schedulers, and only `scrapers` their metrics.
# With routers, `clients` reach those and no node.
networkPolicy:
  enabled: false
  # NetworkPolicy peers that may send requests. By default, every pod of the namespace.
  clients:
    - podSelector: {}
  # Peers that may reach the ports with metrics, such as Prometheus's namespace.
  scrapers: []

# These three need the Prometheus Operator, or Grafana's sidecar, which find them by `labels`.
serviceMonitor: {enabled: false, interval: 15s, labels: {}}
alerts: {enabled: false, labels: {}}
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

# Scales the nodes through KEDA, on what the ServiceMonitor gathers. The target that asks for the
# most nodes wins. Each of `pools` is scaled by itself.
autoscaling:
  enabled: false
  prometheusUrl: ""
  minReplicas: 2
  maxReplicas: 8
  # Only the queues and refusals of these classes count.
  classes: [interactive, standard]
  queuedPerNode: 8
  refusalsPerSecondPerNode: 0.1
  # Without this, a busy fleet would shrink whenever its queues are empty.
  runningPerNode: 192
  scaleDownAfterSeconds: 600
