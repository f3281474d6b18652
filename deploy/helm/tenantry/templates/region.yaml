{{- if .Values.region.enabled }}
{{- $region := list . "region" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "tenantry.metadata" $region | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tenantry.metadata" $region | nindent 2 }}
spec:
  type: {{ .Values.region.serviceType }}
  selector:
    {{- include "tenantry.selector" $region | nindent 4 }}
  ports:
    - {name: https, port: 7443, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tenantry.metadata" $region | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "tenantry.selector" $region | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tenantry.metadata" $region | nindent 2 }}
spec:
  replicas: {{ .Values.region.replicas }}
  selector:
    matchLabels:
      {{- include "tenantry.selector" $region | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tenantry.selector" $region | nindent 8 }}
    spec:
      {{- include "tenantry.pod" . | nindent 6 }}
      # Its token lets the region read the keys with which the cluster signs, as any service account may.
      serviceAccountName: {{ .Release.Name }}-region
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "tenantry.selector" $region | nindent 14 }}
      containers:
        - name: region
          {{- include "tenantry.container" . | nindent 10 }}
          args: [region, serve, --dir, /var/lib/tenantry, --listen, "0.0.0.0:7443", --metrics, "0.0.0.0:9443"]
          env:
            {{- if .Values.region.passphrase }}
            - {name: TENANTRY_PASSPHRASE_FILE, value: /run/tenantry/passphrase}
            {{- end }}
            {{- range .Values.region.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: https, containerPort: 7443}
            - {name: metrics, containerPort: 9443}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
          # /healthz also fails while the database is away, which no restart mends.
          livenessProbe:
            tcpSocket: {port: metrics}
            failureThreshold: 6
          resources: {{ toJson .Values.region.resources }}
          # Each server writes its lock and its audit log beside the region's files, so those go in one by one.
          volumeMounts:
            - {name: directory, mountPath: /var/lib/tenantry}
            - {name: files, subPath: store.json, mountPath: /var/lib/tenantry/store.json, readOnly: true}
            {{- if .Values.region.passphrase }}
            - {name: files, subPath: passphrase, mountPath: /run/tenantry/passphrase, readOnly: true}
            {{- else }}
            - {name: files, subPath: store.key, mountPath: /var/lib/tenantry/store.key, readOnly: true}
            {{- end }}
            {{- with .Values.region.databaseCa }}
            - {name: files, subPath: database-ca.pem, mountPath: {{ quote . }}, readOnly: true}
            {{- end }}
      volumes:
        - name: directory
          emptyDir: {}
        - name: files
          secret:
            secretName: {{ quote .Values.region.secret }}
            defaultMode: 0440
            # With the keys listed, a missing one is reported, and not mounted as an empty directory.
            items:
              {{- $key := ternary "passphrase" "store.key" .Values.region.passphrase }}
              - {key: store.json, path: store.json}
              - {key: {{ $key }}, path: {{ $key }}}
              {{- if .Values.region.databaseCa }}
              - {key: database-ca.pem, path: database-ca.pem}
              {{- end }}
{{- end }}
