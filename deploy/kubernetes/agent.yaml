# Replicas of a stock client, each with its own key, under the one name acme|<region>|web. Needs Kubernetes 1.29.
# A program that opens a Tenantry Node with the token file needs neither of the two extra containers.
#
#   tenantry token create --dir east --tenant acme --agent web --replicas --uses unlimited --ttl unlimited > token
#   kubectl create secret generic web-tenantry-token --from-file=token
#
# Replace both images: `tenantry` stands for one of yours that holds dist/tenantry on its PATH.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 3
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
      initContainers:
        - name: enroll
          image: tenantry
          command: [tenantry]
          args: [enroll, --dir, /run/identity/web, --token-file, /run/join/token]
          volumeMounts:
            - {name: identity, mountPath: /run/identity}
            - {name: token, mountPath: /run/join, readOnly: true}
        - name: refresh
          image: tenantry
          restartPolicy: Always
          command: [tenantry]
          args: [refresh, --dir, /run/identity/web, --watch]
          volumeMounts:
            - {name: identity, mountPath: /run/identity}
      containers:
        # Reads key.pem, cert.pem and ca.pem in /run/identity/web at each connect. It never sees the token.
        - name: web
          image: web
          volumeMounts:
            - {name: identity, mountPath: /run/identity, readOnly: true}
      volumes:
        - name: identity
          emptyDir: {medium: Memory}
        - name: token
          secret: {secretName: web-tenantry-token, defaultMode: 0440}
