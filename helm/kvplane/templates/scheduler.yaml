{{- $me := list . "scheduler" }}
{{- $name := print (include "kvplane.name" .) "-scheduler" }}
{{- $scheduler := .Values.scheduler }}
{{- $sqlite := not .Values.database.urlSecret }}
{{- $tls := .Values.security.schedulerTls }}
{{- $secrets := dict "token" .Values.security.schedulerTokenSecret "tls" $tls.secret "node-ca" $tls.clientSecret }}
{{- $metricsPort := get $scheduler.flags "metrics-port" | default 9400 | int }}
{{- /* The kubelet's gRPC probe speaks no TLS. */}}
{{- $probe := ternary "grpc: {port: 50050}" "tcpSocket: {port: grpc}" (empty $tls.secret) }}
{{- /* With one replica, nodes have nowhere to move during a pause. */}}
{{- $pause := ternary 0 (int $scheduler.preStopSeconds) $sqlite -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvplane.metadata" $me | nindent 2 }}
spec:
  replicas: {{ ternary (ternary 1 2 $sqlite) $scheduler.replicas (kindIs "invalid" $scheduler.replicas) }}
  strategy:
    {{- if $sqlite }}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
    {{- end }}
  selector:
    matchLabels: {{- include "kvplane.selector" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvplane.podLabels" $me | nindent 8 }}
      annotations: {{ merge (dict "checksum/classes" (toJson $scheduler.classes | sha256sum)) $scheduler.podAnnotations | toJson }}
    spec:
      {{- include "kvplane.pod" $me | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $pause 20 }}
      containers:
        - {{- include "kvplane.container" $me | nindent 10 }}
          command: [kvplane, scheduler]
          args:
            - "--host={{ .Values.listenAddress }}"
            - --port=50050
            {{- if $scheduler.classes }}
            - --classes=/config/classes.json
            {{- end }}
            {{- if $secrets.token }}
            - --scheduler-token-file=/secrets/token/token
            {{- end }}
            {{- if $tls.secret }}
            - --ssl-certfile=/secrets/tls/tls.crt
            - --ssl-keyfile=/secrets/tls/tls.key
            {{- end }}
            {{- if $tls.clientSecret }}
            - --ssl-ca-certs=/secrets/node-ca/ca.crt
            {{- end }}
            {{- include "kvplane.flags" $scheduler.flags | indent 12 }}
          env:
            {{- /* Not flags, which an older scheduler.image would refuse. */}}
            - {name: KVPLANE_METRICS_HOST, value: {{ quote .Values.listenAddress }}}
            - {name: KVPLANE_METRICS_PORT, value: {{ quote $metricsPort }}}
            {{- include "kvplane.databaseEnv" . | nindent 12 }}
            {{- include "kvplane.tracingEnv" . | indent 12 }}
            {{- include "kvplane.items" $scheduler.env | indent 12 }}
          ports:
            - {name: grpc, containerPort: 50050}
            - {name: metrics, containerPort: {{ $metricsPort }}}
          # None of these depends on the database, since plans do not. KvplaneAuditFailing does.
          startupProbe: { {{- $probe }}, periodSeconds: 2, timeoutSeconds: 3, failureThreshold: 60}
          readinessProbe: { {{- $probe }}, periodSeconds: 5, timeoutSeconds: 3, failureThreshold: 2}
          livenessProbe: { {{- $probe }}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 3}
          {{- with $pause }}
          lifecycle:
            preStop: {sleep: {seconds: {{ . }}}}
          {{- end }}
          resources: {{ toJson $scheduler.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $sqlite }}
            - {name: data, mountPath: /data}
            {{- end }}
            {{- if $scheduler.classes }}
            - {name: config, mountPath: /config, readOnly: true}
            {{- end }}
            {{- include "kvplane.secretMounts" $secrets | indent 12 }}
            {{- include "kvplane.items" $scheduler.volumeMounts | indent 12 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $sqlite }}
        - {name: data, persistentVolumeClaim: {claimName: {{ $name }}}}
        {{- end }}
        {{- if $scheduler.classes }}
        - {name: config, configMap: {name: {{ $name }}}}
        {{- end }}
        {{- include "kvplane.secretVolumes" $secrets | indent 8 }}
        {{- include "kvplane.items" $scheduler.volumes | indent 8 }}
---
# Headless, so that a node gets the address of every ready replica.
apiVersion: v1
kind: Service
metadata: {{- include "kvplane.metadata" $me | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "kvplane.selector" $me | nindent 4 }}
  ports:
    - {name: grpc, port: 50050, targetPort: grpc}
    - {name: metrics, port: {{ $metricsPort }}, targetPort: metrics}
---
{{ include "kvplane.disruptionBudget" $me }}
{{- with $scheduler.classes }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "kvplane.metadata" $me | nindent 2 }}
data:
  classes.json: {{ toJson . | quote }}
{{- end }}
{{- if $sqlite }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "kvplane.metadata" $me | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.database.sqlite.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.database.sqlite.size }}}
{{- end }}
