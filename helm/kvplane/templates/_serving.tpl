{{/* What nodes and routers share. A pool is the nodes of one role, and a component of its own. */}}

{{/* Each pool's component and role. Nodes of both roles are the component `node`. */}}
{{- define "kvplane.pools" -}}
{{- range $role, $_ := .Values.pools | default (dict "both" dict) }}
{{ ternary "node" $role (eq $role "both") }}: {{ $role }}
{{- end }}
{{- end }}

{{/* The component that clients, or the gateway, talk to. */}}
{{- define "kvplane.front" -}}
{{ ternary "router" "node" .Values.router.enabled }}
{{- end }}

{{- define "kvplane.workloadKind" -}}
{{ ternary "StatefulSet" "Deployment" (include "kvplane.valuesOf" . | fromJson).spool.persistent }}
{{- end }}

{{/* These two take the values under `spool`. */}}
{{- define "kvplane.spoolClaim" -}}
volumeClaimTemplates:
  - metadata: {name: spool}
    spec:
      accessModes: [ReadWriteOnce]
      {{- with .storageClass }}
      storageClassName: {{ quote . }}
      {{- end }}
      resources:
        requests: {storage: {{ add1 .gibibytes }}Gi}
{{- end }}

{{- define "kvplane.spoolVolume" -}}
{{- if not .persistent }}
- {name: spool, emptyDir: {sizeLimit: {{ add1 .gibibytes }}Gi}}
{{- end }}
{{- end }}

{{- define "kvplane.servingSecrets" -}}
{{- $security := .Values.security -}}
keys: {{ quote $security.apiKeysSecret }}
token: {{ quote $security.schedulerTokenSecret }}
tls: {{ quote $security.nodeTls.secret }}
scheduler-ca: {{ quote $security.schedulerTls.secret }}
scheduler-client: {{ quote $security.schedulerTls.clientSecret }}
{{- end }}

{{- define "kvplane.securityArgs" -}}
{{- $root := first . }}
{{- $security := $root.Values.security }}
{{- $link := $security.schedulerTls }}
{{- $secrets := include "kvplane.servingSecrets" $root | fromYaml }}
{{- $behindGateway := and $root.Values.gateway.enabled (eq (last .) (include "kvplane.front" $root)) }}
{{- if $secrets.keys }}
- --api-key-file=/secrets/keys/keys.json
{{- end }}
{{- if $secrets.tls }}
- --ssl-certfile=/secrets/tls/tls.crt
- --ssl-keyfile=/secrets/tls/tls.key
{{- end }}
{{- if $security.nodeTls.mutual }}
- --ssl-ca-certs=/secrets/tls/ca.crt
{{- end }}
{{- if and $behindGateway (include "kvplane.trustsGateway" $root) }}
- "--trusted-grpc-gateways={{ join "," $root.Values.gateway.podCidrs }}"
{{- end }}
{{- if and $secrets.tls $behindGateway }}
- --no-ssl-grpc
{{- end }}
{{- if $secrets.token }}
- --scheduler-token-file=/secrets/token/token
{{- end }}
{{- if $link.secret }}
- --scheduler-ca-certs=/secrets/scheduler-ca/ca.crt
{{- with $link.serverName }}
- "--scheduler-server-name={{ . }}"
{{- end }}
{{- end }}
{{- if $link.clientSecret }}
- --scheduler-certfile=/secrets/scheduler-client/tls.crt
- --scheduler-keyfile=/secrets/scheduler-client/tls.key
{{- end }}
{{- /* Routers call nodes, and nodes call each other for the KV of a request that moves. */}}
{{- if and $secrets.tls $root.Values.router.enabled }}
- --node-ca-certs=/secrets/tls/ca.crt
- "--node-server-name={{ $security.nodeTls.serverName | default (include "kvplane.name" $root) }}"
{{- if $security.nodeTls.mutual }}
- --node-certfile=/secrets/tls/tls.crt
- --node-keyfile=/secrets/tls/tls.key
{{- end }}
{{- end }}
{{- end }}

{{- define "kvplane.servingEnv" -}}
# Our kernels, CuPy and the CUDA driver all keep their caches under HOME.
- {name: HOME, value: /cache}
- {name: USER, value: kvplane}
- {name: HF_HUB_CACHE, value: /models/hub}
{{- with .Values.node.hubTokenSecret }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: token}
{{- end }}
{{- include "kvplane.tracingEnv" . }}
{{- end }}

{{- define "kvplane.servingProbes" -}}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.security.nodeTls.secret) -}}
readinessProbe:
  httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 2
livenessProbe:
  httpGet: {path: /health/live, port: http, scheme: {{ $scheme }}}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 3
{{- with .Values.node.preStopSeconds }}
lifecycle:
  preStop: {sleep: {seconds: {{ int . }}}}
{{- end }}
{{- end }}

{{/* For Prometheus, for routers, and for gRPC clients that balance over the pods themselves. */}}
{{- define "kvplane.headlessService" -}}
apiVersion: v1
kind: Service
metadata: {{- include "kvplane.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "kvplane.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
{{- end }}
