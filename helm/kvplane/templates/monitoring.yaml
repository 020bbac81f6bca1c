{{- define "kvplane.monitoringMetadata" -}}
{{- $root := first . -}}
{{- $labels := include "kvplane.labels" (list $root "monitoring") | fromYaml -}}
name: {{ include "kvplane.name" $root }}
namespace: {{ quote $root.Release.Namespace }}
labels: {{ merge $labels (last .).labels | toJson }}
{{- end }}

{{- $series := include "kvplane.series" . }}
{{- $schedulers := printf "namespace=%q,job=\"%s-scheduler\"" .Release.Namespace (include "kvplane.name" .) }}
{{- $security := .Values.security }}

{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "kvplane.monitoringMetadata" (list . .Values.serviceMonitor) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "kvplane.selector" (list . "node") | nindent 6 }}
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
{{- $spoolBytes := mul .Values.node.spool.gibibytes 1073741824 | toString }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "kvplane.monitoringMetadata" (list . .Values.alerts) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "$SERIES" $series | replace "$SCHEDULERS" $schedulers | replace "$SPOOL_BYTES" $spoolBytes | fromYaml | toYaml | nindent 2 }}
{{- end }}

{{- if .Values.dashboard.enabled }}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $panels := list }}
{{- range $index, $panel := .Files.Get "files/panels.yaml" | replace "$SERIES" $series | replace "$SCHEDULERS" $schedulers | fromYamlArray }}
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
