{{- $service := .Values.node.service -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvplane.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "kvplane.labels" (list . "api") | nindent 4 }}
  annotations: {{ toJson $service.annotations }}
spec:
  type: {{ $service.type }}
  selector: {{- include "kvplane.selector" (list . (include "kvplane.front" .)) | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    {{- /* A load balancer's traffic would be in clear, and can come from a trusted address. */}}
    {{- if not (include "kvplane.grpcForGatewayOnly" .) }}
    - {name: grpc, port: 50051, targetPort: grpc}
    {{- end }}
