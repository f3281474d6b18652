{{- range $name, $it := .Values.workloads }}
{{- $workload := list $ $name }}
{{- $ours := ternary (printf "%s-broker.%s.svc:61614" $.Release.Name $.Release.Namespace) "" $.Values.broker.enabled }}
{{- $broker := $it.broker | default $ours | required (printf "this release has no broker; set workloads.%s.broker" $name) }}
{{- $confined := dict "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "tenantry.metadata" $workload | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tenantry.metadata" $workload | nindent 2 }}
spec:
  replicas: {{ dig "replicas" 1 $it }}
  selector:
    matchLabels:
      {{- include "tenantry.selector" $workload | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tenantry.selector" $workload | nindent 8 }}
    spec:
      {{- include "tenantry.pod" $ | nindent 6 }}
      serviceAccountName: {{ $.Release.Name }}-{{ $name }}
      initContainers:
        - name: enroll
          {{- include "tenantry.container" $ | nindent 10 }}
          args: [enroll, --dir, /var/lib/tenantry/identity, --jwt-file, /run/tenantry/jwt]
          env:
            - {name: TENANTRY_TOKEN, value: {{ trim $it.token | quote }}}
          resources: {{ toJson $.Values.proxy.resources }}
          volumeMounts:
            - {name: identity, mountPath: /var/lib/tenantry}
            - {name: jwt, mountPath: /run/tenantry, readOnly: true}
        - name: proxy
          {{- include "tenantry.container" $ | nindent 10 }}
          restartPolicy: Always
          args:
            - proxy
            - --dir=/var/lib/tenantry/identity
            - --listen=127.0.0.1:{{ $it.port | default 61613 }}
            - {{ printf "--broker=%s" $broker | quote }}
          resources: {{ toJson $.Values.proxy.resources }}
          # Each renewal reads the JWT again.
          volumeMounts:
            - {name: identity, mountPath: /var/lib/tenantry}
            - {name: jwt, mountPath: /run/tenantry, readOnly: true}
      containers:
        # The application sees neither the key nor the JWT.
        - {{ mergeOverwrite (dict "name" "application" "securityContext" $confined) $it.container | toJson }}
      volumes:
        - name: identity
          emptyDir: {medium: Memory}
        - name: jwt
          projected:
            defaultMode: 0440
            sources:
              - serviceAccountToken:
                  path: jwt
                  audience: {{ $it.audience | default "tenantry" | quote }}
                  expirationSeconds: 3600
{{- end }}
