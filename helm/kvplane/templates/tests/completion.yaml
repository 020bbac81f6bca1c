{{- $me := list . "test" }}
{{- $name := include "kvplane.name" . }}
{{- $security := .Values.security }}
{{- $secrets := dict "node-ca" $security.nodeTls.secret "client" $security.client.tlsSecret -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "kvplane.metadata" $me | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "kvplane.pod" $me | nindent 2 }}
  restartPolicy: Never
  containers:
    - {{- include "kvplane.container" $me | nindent 6 }}
      command:
        - python
        - -c
        - | {{- .Files.Get "files/completion.py" | nindent 10 }}
      env:
        - {name: SERVICE, value: {{ $name }}}
        {{- if .Values.router.enabled }}
        - {name: ROUTERS, value: "true"}
        {{- end }}
        {{- if $security.nodeTls.secret }}
        - {name: SERVER_NAME, value: {{ $security.nodeTls.serverName | default $name | quote }}}
        - {name: AUTHORITIES, value: /secrets/node-ca/ca.crt}
        {{- end }}
        {{- if $security.client.tlsSecret }}
        - {name: CERTIFICATE, value: /secrets/client}
        {{- end }}
        {{- with $security.client.keySecret }}
        - name: API_KEY
          valueFrom:
            secretKeyRef: {name: {{ quote . }}, key: key}
        {{- end }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {cpu: 500m, memory: 128Mi}
      volumeMounts: {{- include "kvplane.secretMounts" $secrets | indent 8 }}
  volumes: {{- include "kvplane.secretVolumes" $secrets | indent 4 }}
