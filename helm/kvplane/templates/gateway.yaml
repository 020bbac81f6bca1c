{{- if .Values.gateway.enabled }}
{{- $me := list . "gateway" }}
{{- $name := print (include "kvplane.name" .) "-gateway" }}
{{- $gateway := .Values.gateway }}
{{- $node := .Values.node }}
{{- $secrets := dict "tls" $gateway.tlsSecret }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $secrets.tls) }}
{{- $traces := and .Values.tracing.endpoint (eq .Values.tracing.protocol "grpc") }}
{{- /* With --enable-trace, smg passes on the tracestate in which a client names any tenant. */}}
{{- $flags := deepCopy $gateway.flags }}
{{- if and $traces (not (include "kvplane.trustsGateway" .)) (not (hasKey $flags "enable-trace")) }}
{{- $_ := set $flags "enable-trace" true }}
{{- end }}
{{- if and $traces (not (hasKey $flags "otlp-traces-endpoint")) }}
{{- with include "kvplane.gatewayCollector" . }}{{ $_ := set $flags "otlp-traces-endpoint" . }}{{ end }}
{{- end }}
{{- /* smg has no --no- forms: a switch that is off is left out. */}}
{{- range $flag, $value := $gateway.flags }}
{{- if eq (toJson $value) "false" }}{{ $_ := unset $flags $flag }}{{ end }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvplane.metadata" $me | nindent 2 }}
spec:
  replicas: {{ $gateway.replicas }}
  selector:
    matchLabels: {{- include "kvplane.selector" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvplane.podLabels" $me | nindent 8 }}
      annotations: {{ toJson $gateway.podAnnotations }}
    spec:
      {{- include "kvplane.pod" $me | nindent 6 }}
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: {{ add $node.preStopSeconds $node.shutdownTimeoutSeconds 20 }}
      containers:
        - {{- include "kvplane.container" $me | nindent 10 }}
          command: [smg, launch]
          args:
            - "--host={{ .Values.listenAddress }}"
            - --port=8000
            - "--prometheus-host={{ .Values.listenAddress }}"
            - --prometheus-port=29000
            - --shutdown-grace-period-secs={{ int $node.shutdownTimeoutSeconds }}
            - --service-discovery
            - --service-discovery-namespace={{ .Release.Namespace }}
            - --service-discovery-port=50051
            - --selector
            {{- range $label, $value := include "kvplane.selector" (list . (include "kvplane.front" .)) | fromYaml }}
            - {{ $label }}={{ $value }}
            {{- end }}
            {{- if $gateway.apiKeySecret }}
            # smg reads no variable. The kubelet fills this in, so the pod's spec has no key.
            - --api-key=$(API_KEY)
            {{- end }}
            {{- if $secrets.tls }}
            - --tls-cert-path=/secrets/tls/tls.crt
            - --tls-key-path=/secrets/tls/tls.key
            {{- end }}
            {{- include "kvplane.flags" $flags | indent 12 }}
          env:
            - {name: HOME, value: /tmp}
            {{- with $gateway.apiKeySecret }}
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: key}
            {{- end }}
            {{- include "kvplane.items" $gateway.env | indent 12 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 29000}
          startupProbe:
            httpGet: {path: /liveness, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readiness, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
          {{- with $node.preStopSeconds }}
          lifecycle:
            preStop: {sleep: {seconds: {{ int . }}}}
          {{- end }}
          resources: {{ toJson $gateway.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- include "kvplane.secretMounts" $secrets | indent 12 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- include "kvplane.secretVolumes" $secrets | indent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvplane.metadata" $me | nindent 2 }}
  annotations: {{ toJson $gateway.service.annotations }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{- include "kvplane.selector" $me | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
{{ include "kvplane.disruptionBudget" $me }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "kvplane.metadata" $me | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "kvplane.metadata" $me | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "kvplane.metadata" $me | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
