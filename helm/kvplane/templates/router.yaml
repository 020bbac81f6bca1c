{{- if .Values.router.enabled }}
{{- $me := list . "router" }}
{{- $name := include "kvplane.name" . }}
{{- $node := .Values.node }}
{{- $router := include "kvplane.valuesOf" $me | fromJson }}
{{- $autoscaling := $router.autoscaling }}
{{- $secrets := include "kvplane.servingSecrets" . | fromYaml }}
{{- $nodes := list }}
{{- range $component, $_ := include "kvplane.pools" . | fromYaml }}
{{- $nodes = append $nodes (printf "%s-%s:50051" $name $component) }}
{{- end -}}
apiVersion: apps/v1
kind: {{ include "kvplane.workloadKind" $me }}
metadata: {{- include "kvplane.metadata" $me | nindent 2 }}
spec:
  {{- if not $autoscaling.enabled }}
  replicas: {{ $router.replicas }}
  {{- else }}
  {{- include "kvplane.presentReplicas" $me | nindent 2 }}
  {{- end }}
  {{- if $router.spool.persistent }}
  serviceName: {{ $name }}-router
  podManagementPolicy: Parallel
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ $router.maxUnavailable }}}
  {{- include "kvplane.spoolClaim" $router.spool | nindent 2 }}
  {{- else }}
  # A router is not ready before a node is.
  progressDeadlineSeconds: {{ add $node.startupSeconds $node.shutdownTimeoutSeconds 600 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  {{- end }}
  selector:
    matchLabels: {{- include "kvplane.selector" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvplane.podLabels" $me | nindent 8 }}
      annotations: {{ toJson $router.podAnnotations }}
    spec:
      {{- include "kvplane.pod" $me | nindent 6 }}
      # The last 60 s are for shipping the spool.
      terminationGracePeriodSeconds: {{ add $node.preStopSeconds $node.shutdownTimeoutSeconds 60 }}
      containers:
        - {{- include "kvplane.container" $me | nindent 10 }}
          command: [kvplane, router]
          args:
            - {{ quote $node.model }}
            - "--host={{ .Values.listenAddress }}"
            - --port=8000
            - --grpc-port=50051
            - --nodes={{ join "," $nodes }}
            - --scheduler={{ $name }}-scheduler:50050
            - --spool=/spool
            - --spool-max-bytes={{ mul $router.spool.gibibytes 1073741824 }}
            - --shutdown-timeout={{ int $node.shutdownTimeoutSeconds }}
            {{- include "kvplane.securityArgs" $me | indent 12 }}
            {{- include "kvplane.flags" $router.flags | indent 12 }}
          env:
            {{- include "kvplane.servingEnv" . | nindent 12 }}
            {{- include "kvplane.items" $router.env | indent 12 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          # Not /health, which waits for a node. A restart would bring none.
          startupProbe:
            httpGet: {path: /health/live, port: http, scheme: {{ ternary "HTTP" "HTTPS" (empty $secrets.tls) }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add $node.startupSeconds 4) 5 }}
          {{- include "kvplane.servingProbes" . | nindent 10 }}
          resources: {{ toJson $router.resources }}
          volumeMounts:
            - {name: spool, mountPath: /spool}
            - {name: models, mountPath: /models}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            {{- include "kvplane.secretMounts" $secrets | indent 12 }}
            {{- include "kvplane.items" $router.volumeMounts | indent 12 }}
      volumes:
        {{- include "kvplane.spoolVolume" $router.spool | indent 8 }}
        - {{ merge (dict "name" "models") ($router.modelVolume | default (dict "emptyDir" dict)) | toJson }}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- include "kvplane.secretVolumes" $secrets | indent 8 }}
        {{- include "kvplane.items" $router.volumes | indent 8 }}
---
{{ include "kvplane.headlessService" $me }}
---
{{ include "kvplane.disruptionBudget" $me }}
{{- if $autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "kvplane.metadata" $me | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: {{ include "kvplane.workloadKind" $me }}
    name: {{ $name }}-router
  minReplicas: {{ $autoscaling.minReplicas }}
  maxReplicas: {{ $autoscaling.maxReplicas }}
  metrics:
    - type: ContainerResource
      containerResource:
        name: cpu
        container: router
        target: {type: AverageValue, averageValue: {{ $autoscaling.millicoresPerRouter }}m}
{{- end }}
{{- end }}
