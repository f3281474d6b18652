{{- if .Values.broker.enabled }}
{{- $broker := list . "broker" }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tenantry.metadata" $broker | nindent 2 }}
data:
  broker.toml: {{ quote .Values.broker.settings }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tenantry.metadata" $broker | nindent 2 }}
spec:
  type: {{ .Values.broker.serviceType }}
  selector:
    {{- include "tenantry.selector" $broker | nindent 4 }}
  ports:
    - {name: tls, port: 61614, targetPort: tls}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "tenantry.metadata" $broker | nindent 2 }}
spec:
  # The standalone broker is one node: a second would have queues of its own.
  replicas: 1
  serviceName: {{ .Release.Name }}-broker
  selector:
    matchLabels:
      {{- include "tenantry.selector" $broker | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tenantry.selector" $broker | nindent 8 }}
      annotations:
        checksum/settings: {{ sha256sum .Values.broker.settings | quote }}
    spec:
      {{- include "tenantry.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: broker
          {{- include "tenantry.container" . | nindent 10 }}
          args:
            - broker
            - --dir=/var/lib/tenantry/identity
            - --data=/var/lib/tenantry/data
            - --token-file=/run/tenantry/token
            - --config=/etc/tenantry/broker.toml
            - --listen=0.0.0.0:61614
            - --metrics=0.0.0.0:9445
          ports:
            - {name: tls, containerPort: 61614}
            - {name: metrics, containerPort: 9445}
          # Not /healthz, which fails while the region is away or the disk is full. Clients are served through both.
          readinessProbe:
            tcpSocket: {port: metrics}
            periodSeconds: 5
          resources: {{ toJson .Values.broker.resources }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/tenantry}
            - {name: token, mountPath: /run/tenantry, readOnly: true}
            - {name: settings, mountPath: /etc/tenantry, readOnly: true}
      volumes:
        - name: token
          secret: {secretName: {{ quote .Values.broker.tokenSecret }}, defaultMode: 0440}
        - name: settings
          configMap: {name: {{ .Release.Name }}-broker}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.broker.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.broker.storage }}}
{{- end }}
