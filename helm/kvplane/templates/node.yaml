{{- $name := include "kvplane.name" . }}
{{- $secrets := include "kvplane.servingSecrets" . | fromYaml }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $secrets.tls) }}
{{- range $component, $role := include "kvplane.pools" . | fromYaml }}
{{- $me := list $ $component }}
{{- $node := include "kvplane.valuesOf" $me | fromJson }}
{{- $resources := deepCopy $node.resources }}
{{- $flags := deepCopy $node.flags }}
{{- if $node.gpus }}
{{- $_ := merge $resources (dict "limits" (dict "nvidia.com/gpu" $node.gpus)) }}
{{- end }}
{{- if gt (int $node.gpus) 1 }}
{{- $_ := merge $flags (dict "tensor-parallel-size" $node.gpus) }}
{{- end }}
---
apiVersion: apps/v1
kind: {{ include "kvplane.workloadKind" $me }}
metadata: {{- include "kvplane.metadata" $me | nindent 2 }}
spec:
  {{- if not $.Values.autoscaling.enabled }}
  replicas: {{ $node.replicas }}
  {{- else }}
  {{- include "kvplane.presentReplicas" $me | nindent 2 }}
  {{- end }}
  {{- if $node.spool.persistent }}
  serviceName: {{ $name }}-{{ $component }}
  podManagementPolicy: Parallel
  updateStrategy:
    # A cluster without the feature gate MaxUnavailableStatefulSet replaces one pod at a time.
    rollingUpdate: {maxUnavailable: {{ $node.maxUnavailable }}}
  {{- include "kvplane.spoolClaim" $node.spool | nindent 2 }}
  {{- else }}
  progressDeadlineSeconds: {{ add $node.startupSeconds $node.shutdownTimeoutSeconds 600 }}
  strategy:
    # A surge would wait for ever in a cluster with no spare GPU.
    rollingUpdate: {maxUnavailable: {{ $node.maxUnavailable }}, maxSurge: {{ ternary 1 0 (empty $node.gpus) }}}
  {{- end }}
  selector:
    matchLabels: {{- include "kvplane.selector" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvplane.podLabels" $me | nindent 8 }}
      annotations: {{ toJson $node.podAnnotations }}
    spec:
      {{- include "kvplane.pod" $me | nindent 6 }}
      # The last 90 s are for the engine's last step and for shipping the spool.
      terminationGracePeriodSeconds: {{ add $node.preStopSeconds $node.shutdownTimeoutSeconds 90 }}
      containers:
        - {{- include "kvplane.container" $me | nindent 10 }}
          command: [kvplane, node]
          args:
            - {{ quote $node.model }}
            - "--host={{ $.Values.listenAddress }}"
            - --port=8000
            - --grpc-port=50051
            - --device={{ ternary "cpu" "cuda" (empty $node.gpus) }}
            - --kernels={{ $node.kernels }}
            {{- if ne $role "both" }}
            - --role={{ $role }}
            {{- end }}
            - --scheduler={{ $name }}-scheduler:50050
            - --spool=/spool
            - --spool-max-bytes={{ mul $node.spool.gibibytes 1073741824 }}
            - --shutdown-timeout={{ int $node.shutdownTimeoutSeconds }}
            {{- include "kvplane.securityArgs" $me | indent 12 }}
            {{- include "kvplane.flags" $flags | indent 12 }}
          env:
            {{- include "kvplane.servingEnv" $ | nindent 12 }}
            {{- include "kvplane.items" $node.env | indent 12 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          startupProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add $node.startupSeconds 4) 5 }}
          {{- include "kvplane.servingProbes" $ | nindent 10 }}
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: spool, mountPath: /spool}
            - {name: models, mountPath: /models}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- include "kvplane.secretMounts" $secrets | indent 12 }}
            {{- include "kvplane.items" $node.volumeMounts | indent 12 }}
      volumes:
        {{- include "kvplane.spoolVolume" $node.spool | indent 8 }}
        - {{ merge (dict "name" "models") ($node.modelVolume | default (dict "emptyDir" dict)) | toJson }}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $node.sharedMemory }}}}
        {{- include "kvplane.secretVolumes" $secrets | indent 8 }}
        {{- include "kvplane.items" $node.volumes | indent 8 }}
---
{{ include "kvplane.headlessService" $me }}
---
{{ include "kvplane.disruptionBudget" $me }}
{{- end }}
