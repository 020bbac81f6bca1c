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

{{/* The hooks run the scheduler's image, and go where a scheduler may. */}}
{{- define "kvplane.valuesOf" -}}
{{- $values := (first .).Values -}}
{{- get $values (last .) | default $values.scheduler | toJson -}}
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
{{- else if has (last .) (list "scheduler" "gateway") }}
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

{{- define "kvplane.nodeKind" -}}
{{ ternary "StatefulSet" "Deployment" .Values.node.spool.persistent }}
{{- end }}

{{/* "true" if nodes ask others for a key or certificate, and admit the gateway by its address. */}}
{{- define "kvplane.trustsGateway" -}}
{{- $security := .Values.security -}}
{{- if and .Values.gateway.enabled (or $security.apiKeysSecret $security.nodeTls.mutual) }}true{{ end -}}
{{- end }}

{{/* "true" if, for the gateway's sake, the nodes' gRPC port lacks a guard that HTTP has. */}}
{{- define "kvplane.grpcForGatewayOnly" -}}
{{- $security := .Values.security -}}
{{- if and .Values.gateway.enabled (or $security.apiKeysSecret $security.nodeTls.secret) }}true{{ end -}}
{{- end }}

{{/* The labels that the ServiceMonitor gives to this release's series. */}}
{{- define "kvplane.series" -}}
namespace="{{ .Release.Namespace }}",job="{{ include "kvplane.name" . }}-node"
{{- end }}

{{/*
Under autoscaling, the number of nodes that there are. Left out, it would go back to 1, unless helm
applies on the server and has lost the field to the autoscaler. Then it is best left out, since a
rollback would conflict on it. Both kinds are looked up, as node.spool.persistent may have changed.
*/}}
{{- define "kvplane.presentReplicas" -}}
{{- $name := printf "%s-node" (include "kvplane.name" .) }}
{{- $kind := include "kvplane.nodeKind" . }}
{{- $other := ternary "Deployment" "StatefulSet" .Values.node.spool.persistent }}
{{- with lookup "apps/v1" $kind .Release.Namespace $name | default (lookup "apps/v1" $other .Release.Namespace $name) }}
{{- $lost := false }}
{{- range .metadata.managedFields }}
{{- if and (eq .manager "helm") (eq .operation "Apply") }}
{{- $lost = not (hasKey (dig "fieldsV1" "f:spec" dict .) "f:replicas") }}
{{- end }}
{{- end }}
{{- if not (and $lost (eq .kind $kind)) }}replicas: {{ .spec.replicas }}{{ end }}
{{- end }}
{{- end }}
