{{/* Templates that take a list get the root context first, and then a component's name. */}}

{{/* It leaves room for a suffix within the 52 characters that a StatefulSet's name may have. */}}
{{- define "kvplane.name" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-kvplane") (contains "kvplane" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | replace "." "-" | trunc 46 | trimSuffix "-" -}}
{{- end }}

{{- define "kvplane.selector" -}}
app.kubernetes.io/name: kvplane
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Pods get only the selector's labels, so that a new chart version alone restarts none. */}}
{{- define "kvplane.labels" -}}
{{- $root := first . -}}
{{ include "kvplane.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: {{ print $root.Chart.Name "-" $root.Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "kvplane.metadata" -}}
name: {{ include "kvplane.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "kvplane.labels" . | nindent 2 }}
{{- end }}

{{/* A component's values. The hooks run the scheduler's image, and go where a scheduler may. */}}
{{- define "kvplane.valuesOf" -}}
{{- $values := (first .).Values -}}
{{- if $role := get (include "kvplane.pools" (first .) | fromYaml) (last .) -}}
{{- $shared := set (deepCopy $values.node) "autoscaling" (deepCopy $values.autoscaling) -}}
{{- mergeOverwrite $shared (get $values.pools $role | default dict) | toJson -}}
{{- else if eq (last .) "router" -}}
{{- include "kvplane.routerValues" $values -}}
{{- else -}}
{{- get $values (last .) | default $values.scheduler | toJson -}}
{{- end -}}
{{- end }}

{{/* Routers answer in the nodes' place, so they get what says how to, and the files that it names. */}}
{{- define "kvplane.routerValues" -}}
{{- $router := deepCopy .router -}}
{{- range list "modelVolume" "env" "volumes" "volumeMounts" "serviceAccountName" -}}
{{- if kindIs "invalid" (index $router .) -}}
{{- $_ := set $router . (get $.node .) -}}
{{- end -}}
{{- end -}}
{{- $inherited := pick .node.flags
  "allow-credentials" "allowed-headers" "allowed-media-domains" "allowed-methods" "allowed-origins"
  "chat-template" "default-chat-template-kwargs" "download-dir" "enable-auto-tool-choice"
  "enable-log-requests" "generation-config" "image-memory" "language-model-only"
  "limit-mm-per-prompt" "log-format" "log-level" "max-logprobs" "mm-processor-kwargs"
  "otlp-traces-endpoint" "override-generation-config" "queue-timeout" "reasoning-parser" "revision"
  "served-model-name" "share-prefix-cache" "ssl-cert-reqs" "tokenizer" "tokenizer-revision"
  "tool-call-parser" "trusted-grpc-gateways"
-}}
{{- range $flag, $value := $inherited -}}
{{- if not (hasKey $router.flags $flag) }}{{ $_ := set $router.flags $flag $value }}{{ end -}}
{{- end -}}
{{- toJson $router -}}
{{- end }}

{{- define "kvplane.podLabels" -}}
{{- $own := include "kvplane.valuesOf" . | fromJson -}}
{{- merge (include "kvplane.selector" . | fromYaml) $own.podLabels | toYaml -}}
{{- end }}

{{- define "kvplane.pod" -}}
{{- $root := first . -}}
{{- $own := include "kvplane.valuesOf" . | fromJson -}}
# They would set variables named KVPLANE_*, which kvplane reads as flags.
enableServiceLinks: false
automountServiceAccountToken: {{ eq (last .) "gateway" }}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
  fsGroupChangePolicy: OnRootMismatch
  {{- with $root.Values.podSecurityContext }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
{{- if get $own . }}
{{ . }}: {{ get $own . | toJson }}
{{- end }}
{{- end }}
{{- if $own.topologySpreadConstraints }}
topologySpreadConstraints: {{ toJson $own.topologySpreadConstraints }}
{{- else if has (last .) (list "scheduler" "router" "gateway") }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "kvplane.selector" . | nindent 8 }}
{{- end }}
{{- end }}

{{- define "kvplane.container" -}}
{{- $image := (include "kvplane.valuesOf" . | fromJson).image -}}
name: {{ last . }}
image: {{ print $image.repository ":" ($image.tag | default (first .).Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* A map of flags as arguments. toJson keeps a large number from turning into 1e+06. */}}
{{- define "kvplane.flags" -}}
{{- range $name, $value := . }}
{{- if kindIs "bool" $value }}
- --{{ ternary "" "no-" $value }}{{ $name }}
{{- else if kindIs "slice" $value }}
- --{{ $name }}
{{- range $value }}
- {{ ternary . (toJson .) (kindIs "string" .) | quote }}
{{- end }}
{{- else if not (kindIs "invalid" $value) }}
- {{ print "--" $name "=" (ternary $value (toJson $value) (kindIs "string" $value)) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* The items of a list from the values, to follow the chart's own. */}}
{{- define "kvplane.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "kvplane.tracingEnv" -}}
{{- with .Values.tracing.endpoint }}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
- {name: OTEL_EXPORTER_OTLP_PROTOCOL, value: {{ quote $.Values.tracing.protocol }}}
{{- end }}
{{- end }}

{{- /* tracing.endpoint as smg takes it, HOST:PORT. Empty for https, since smg exports without TLS. */ -}}
{{- define "kvplane.gatewayCollector" -}}
{{- $url := urlParse .Values.tracing.endpoint }}
{{- if eq $url.scheme "http" }}
{{- $url.host }}{{ if not (regexMatch ":[0-9]+$" $url.host) }}:80{{ end }}
{{- end }}
{{- end }}

{{- define "kvplane.databaseEnv" -}}
- name: KVPLANE_DB
  {{- with .Values.database.urlSecret }}
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: {{ quote $.Values.database.urlKey }}}
  {{- else }}
  value: sqlite:////data/audit.db
  {{- end }}
{{- end }}

{{/*
These two take a map from a folder under /secrets to a Secret's name, or "" for none. A folder
whose name ends in "-ca" gets ca.crt alone, so that a client never sees its server's key.
*/}}
{{- define "kvplane.secretVolumes" -}}
{{- range $folder, $secret := . }}
{{- if $secret }}
- name: {{ $folder }}
  secret:
    secretName: {{ quote $secret }}
    defaultMode: 0440
    {{- if hasSuffix "-ca" $folder }}
    items: [{key: ca.crt, path: ca.crt}]
    {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "kvplane.secretMounts" -}}
{{- range $folder, $secret := . }}
{{- if $secret }}
- {name: {{ $folder }}, mountPath: /secrets/{{ $folder }}, readOnly: true}
{{- end }}
{{- end }}
{{- end }}

{{- define "kvplane.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvplane.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ (include "kvplane.valuesOf" . | fromJson).maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvplane.selector" . | nindent 6 }}
{{- end }}

{{/* "true" if the front asks others for a key or certificate, and admits the gateway by its address. */}}
{{- define "kvplane.trustsGateway" -}}
{{- $security := .Values.security -}}
{{- if and .Values.gateway.enabled (or $security.apiKeysSecret $security.nodeTls.mutual) }}true{{ end -}}
{{- end }}

{{/* "true" if, for the gateway's sake, the front's gRPC port lacks a guard that HTTP has. */}}
{{- define "kvplane.grpcForGatewayOnly" -}}
{{- $security := .Values.security -}}
{{- if and .Values.gateway.enabled (or $security.apiKeysSecret $security.nodeTls.secret) }}true{{ end -}}
{{- end }}

{{/* The labels that the ServiceMonitors give to the series of one component, or of several. */}}
{{- define "kvplane.series" -}}
{{- $name := include "kvplane.name" (first .) -}}
namespace="{{ (first .).Release.Namespace }}",
{{- if eq (len (rest .)) 1 }}job="{{ $name }}-{{ last . }}"
{{- else }}job=~"{{ $name }}-({{ join "|" (rest .) }})"
{{- end }}
{{- end }}

{{/*
Under autoscaling, the number of pods that there are. Left out, it would go back to 1, unless helm
applies on the server and has lost the field to the autoscaler. Then it is best left out, since a
rollback would conflict on it. Both kinds are looked up, as spool.persistent may have changed.
*/}}
{{- define "kvplane.presentReplicas" -}}
{{- $namespace := (first .).Release.Namespace }}
{{- $name := printf "%s-%s" (include "kvplane.name" (first .)) (last .) }}
{{- $kind := include "kvplane.workloadKind" . }}
{{- $other := ternary "Deployment" "StatefulSet" (eq $kind "StatefulSet") }}
{{- with lookup "apps/v1" $kind $namespace $name | default (lookup "apps/v1" $other $namespace $name) }}
{{- $lost := false }}
{{- range .metadata.managedFields }}
{{- if and (eq .manager "helm") (eq .operation "Apply") }}
{{- $lost = not (hasKey (dig "fieldsV1" "f:spec" dict .) "f:replicas") }}
{{- end }}
{{- end }}
{{- if not (and $lost (eq .kind $kind)) }}replicas: {{ .spec.replicas }}{{ end }}
{{- end }}
{{- end }}
