{{- /* Values that are at odds with each other. values.schema.json checks each by itself. */ -}}
{{- $node := .Values.node }}
{{- $security := .Values.security }}
{{- $gateway := .Values.gateway }}
{{- $autoscaling := .Values.autoscaling }}

{{- if and (eq $node.kernels "cuda") (not $node.gpus) }}
{{- fail "node.kernels is cuda, but node.gpus is 0. For nodes without a GPU, add -f values-cpu.yaml." }}
{{- end }}
{{- if and (eq $node.kernels "cpu") $node.gpus }}
{{- fail "node.kernels is cpu, which would leave the GPUs idle. Set node.gpus to 0, or node.kernels to cuda." }}
{{- end }}
{{- if and (gt (int .Values.scheduler.replicas) 1) (not .Values.database.urlSecret) }}
{{- fail "SQLite allows one scheduler. Lower scheduler.replicas, or name PostgreSQL's Secret in database.urlSecret." }}
{{- end }}

{{- $router := .Values.router }}
{{- if $router.enabled }}
{{- $guarded := or $security.apiKeysSecret $security.nodeTls.mutual (get $node.flags "trusted-grpc-gateways") }}
{{- if and $guarded (not $security.schedulerTokenSecret) }}
{{- fail "Nodes that authenticate their callers know a router by the fleet's token. Name its Secret in security.schedulerTokenSecret." }}
{{- end }}
{{- if and $router.autoscaling.enabled (gt (int $router.autoscaling.minReplicas) (int $router.autoscaling.maxReplicas)) }}
{{- fail "router.autoscaling.minReplicas is above router.autoscaling.maxReplicas." }}
{{- end }}
{{- end }}
{{- with .Values.pools }}
{{- if not $router.enabled }}
{{- fail "Only a router hands a request from one pool to another. Set router.enabled, or leave pools empty." }}
{{- end }}
{{- if and (eq (len .) 1) (not (hasKey . "both")) }}
{{- fail (printf "pools has only %s, and only the pools that it names run. Add another, such as pools.both." (first (keys .))) }}
{{- end }}
{{- end }}
{{- range $component := append (include "kvplane.pools" . | fromYaml | keys) (include "kvplane.front" .) }}
{{- $name := printf "%s-%s" (include "kvplane.name" $) $component }}
{{- if gt (len $name) 52 }}
{{- fail (printf "%s has more than the 52 characters that a StatefulSet's name may. Shorten the release's name, or set fullnameOverride." $name) }}
{{- end }}
{{- end }}

{{- if and $security.nodeTls.mutual (not $security.nodeTls.secret) }}
{{- fail "security.nodeTls.mutual needs security.nodeTls.secret." }}
{{- end }}
{{- if and $security.schedulerTls.clientSecret (not $security.schedulerTls.secret) }}
{{- fail "security.schedulerTls.clientSecret needs security.schedulerTls.secret." }}
{{- end }}
{{- if .Values.serviceMonitor.enabled }}
{{- if and $security.apiKeysSecret (not $security.client.keySecret) (not $security.nodeTls.mutual) }}
{{- fail "Prometheus needs an API key to read the nodes' metrics. Name its Secret in security.client.keySecret." }}
{{- end }}
{{- if and $security.nodeTls.mutual (not $security.client.tlsSecret) }}
{{- fail "Prometheus needs a certificate to read the nodes' metrics. Name its Secret in security.client.tlsSecret." }}
{{- end }}
{{- end }}

{{- if include "kvplane.trustsGateway" . }}
{{- if not $gateway.podCidrs }}
{{- fail "smg shows nodes no key and no certificate, so they must trust it by address. List the cluster's pod CIDRs in gateway.podCidrs." }}
{{- end }}
{{- if not .Values.networkPolicy.enabled }}
{{- fail "With gateway.podCidrs, every pod could pass for the gateway. Set networkPolicy.enabled, which lets only the gateway reach the nodes' gRPC port." }}
{{- end }}
{{- if not $gateway.apiKeySecret }}
{{- fail "The gateway would let anyone past the nodes' authentication. Name a key for its clients in gateway.apiKeySecret." }}
{{- end }}
{{- end }}

{{- with .Values.tracing.endpoint }}
{{- $address := (urlParse .).host }}
{{- $port := regexFind ":[0-9]+$" $address | trimPrefix ":" | default "80" | atoi }}
{{- if not (and (regexMatch `^(\[.+\]|[^:]+)(:[0-9]+)?$` $address) (le 1 $port) (le $port 65535)) }}
{{- fail (printf "tracing.endpoint is %q. Give a host and a port from 1 to 65535, such as http://collector:4317 or http://[fd00::1]:4317." .) }}
{{- end }}
{{- end }}

{{- if $autoscaling.enabled }}
{{- if not $autoscaling.prometheusUrl }}
{{- fail "Autoscaling reads its numbers from Prometheus. Set autoscaling.prometheusUrl." }}
{{- end }}
{{- range $component, $role := include "kvplane.pools" . | fromYaml }}
{{- $own := (include "kvplane.valuesOf" (list $ $component) | fromJson).autoscaling }}
{{- if gt (int $own.minReplicas) (int $own.maxReplicas) }}
{{- $where := ternary "" (print " for pools." $role) (empty $.Values.pools) }}
{{- fail (printf "autoscaling.minReplicas is above autoscaling.maxReplicas%s." $where) }}
{{- end }}
{{- end }}
{{- $names := list }}
{{- range .Values.scheduler.classes }}{{ $names = append $names .name }}{{ end }}
{{- $names = $names | default (list "interactive" "standard" "batch") }}
{{- range $autoscaling.classes }}
{{- if not (has . $names) }}
{{- fail (printf "autoscaling.classes names %q, which is no class. Choose from %s." . (join ", " $names)) }}
{{- end }}
{{- end }}
{{- end }}
