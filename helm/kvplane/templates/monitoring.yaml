{{- define "kvplane.monitoringMetadata" -}}
{{- $root := first . -}}
{{- $labels := include "kvplane.labels" (list $root "monitoring") | fromYaml -}}
name: {{ include "kvplane.name" $root }}
namespace: {{ quote $root.Release.Namespace }}
labels: {{ merge $labels (last .).labels | toJson }}
{{- end }}

{{/* It takes the root context and "alerts" or "panels", and gives them as a YAML list. */}}
{{- define "kvplane.queries" -}}
{{- $root := first . }}
{{- $values := $root.Values }}
{{- $text := $root.Files.Get (printf "files/%s.yaml" (last .)) }}
{{- if $values.router.enabled }}
{{- $text = print $text ($root.Files.Get (printf "files/router-%s.yaml" (last .))) }}
{{- end }}
{{- $pools := include "kvplane.pools" $root | fromYaml | keys | sortAlpha }}
{{- $text
  | replace "$NODES" (include "kvplane.series" (prepend $pools $root))
  | replace "$ROUTERS" (include "kvplane.series" (list $root "router"))
  | replace "$FRONT" (include "kvplane.series" (list $root (include "kvplane.front" $root)))
  | replace "$SCHEDULERS" (include "kvplane.series" (list $root "scheduler"))
  | replace "$ROUTER_SPOOL_BYTES" (mul $values.router.spool.gibibytes 1073741824 | toString)
  | replace "$SPOOL_BYTES" (mul $values.node.spool.gibibytes 1073741824 | toString)
}}
{{- end }}

{{- $security := .Values.security }}

{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "kvplane.monitoringMetadata" (list . .Values.serviceMonitor) | nindent 2 }}
spec:
  selector:
    {{- $selector := include "kvplane.selector" (list . "node") | fromYaml }}
    {{- if .Values.router.enabled }}
    {{- $key := "app.kubernetes.io/component" }}
    {{- $components := append (include "kvplane.pools" . | fromYaml | keys | sortAlpha) "router" }}
    {{- $selector = omit $selector $key }}
    matchExpressions: [{key: {{ $key }}, operator: In, values: {{ toJson $components }}}]
    {{- end }}
    matchLabels: {{ toJson $selector }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- with $security.client.keySecret }}
      authorization:
        credentials: {name: {{ quote . }}, key: key}
      {{- end }}
      {{- with $security.nodeTls.secret }}
      scheme: https
      tlsConfig:
        serverName: {{ $security.nodeTls.serverName | default (include "kvplane.name" $) | quote }}
        ca: {secret: {name: {{ quote . }}, key: ca.crt}}
        {{- with $security.client.tlsSecret }}
        cert: {secret: {name: {{ quote . }}, key: tls.crt}}
        keySecret: {name: {{ quote . }}, key: tls.key}
        {{- end }}
      {{- end }}
---
{{- $metadata := include "kvplane.monitoringMetadata" (list . .Values.serviceMonitor) | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{ set $metadata "name" (print $metadata.name "-scheduler") | toJson }}
spec:
  selector:
    matchLabels: {{- include "kvplane.selector" (list . "scheduler") | nindent 6 }}
  endpoints:
    - port: metrics
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
{{- end }}

{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "kvplane.monitoringMetadata" (list . .Values.alerts) | nindent 2 }}
spec:
  groups:
    - name: kvplane
      rules: {{- include "kvplane.queries" (list . "alerts") | fromYamlArray | toYaml | nindent 8 }}
{{- end }}

{{- if .Values.dashboard.enabled }}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $panels := list }}
{{- range $index, $panel := include "kvplane.queries" (list . "panels") | fromYamlArray }}
{{- $targets := list }}
{{- range $legend, $query := $panel.queries }}
{{- $targets = append $targets (dict "refId" (printf "%c" (add 65 (len $targets))) "legendFormat" $legend "expr" $query "datasource" $source) }}
{{- end }}
{{- $panels = append $panels (dict
  "id" (add1 $index)
  "type" "timeseries"
  "title" $panel.title
  "datasource" $source
  "gridPos" (dict "w" 8 "h" 8 "x" (mul 8 (mod $index 3)) "y" (mul 8 (div $index 3)))
  "fieldConfig" (dict "defaults" (dict "unit" $panel.unit "min" 0) "overrides" list)
  "targets" $targets
) }}
{{- end }}
{{- $title := print .Release.Namespace "-" (include "kvplane.name" .) }}
{{- $dashboard := dict
  "title" (print "kvplane: " .Release.Namespace "/" .Release.Name)
  "uid" (sha1sum $title)
  "schemaVersion" 39
  "refresh" "30s"
  "time" (dict "from" "now-1h" "to" "now")
  "templating" (dict "list" (list (dict "name" "datasource" "type" "datasource" "query" "prometheus")))
  "panels" $panels
}}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "kvplane.monitoringMetadata" (list . .Values.dashboard) | nindent 2 }}
data:
  {{ $title }}.json: {{ toJson $dashboard | quote }}
{{- end }}
