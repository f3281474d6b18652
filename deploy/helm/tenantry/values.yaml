image:
  # Where you have pushed the image that `make dist` gives. Required.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullSecrets: []

region:
  enabled: true
  replicas: 3
  # The Secret with the files that `tenantry region init --store` wrote: store.json and store.key.
  secret: tenantry-region
  # True if `init` had --passphrase-file. The Secret then has the key `passphrase`, and no store.key.
  passphrase: false
  # The path that the database's URL gives as sslrootcert, if any. The Secret then has the key `database-ca.pem`.
  databaseCa: ""
  # Such as PGPASSWORD.
  env: []
  serviceType: ClusterIP
  resources:
    requests: {cpu: 100m, memory: 128Mi}

broker:
  enabled: true
  # The Secret whose key `token` is from `tenantry token create --broker`. The broker waits for it.
  tokenSecret: tenantry-broker
  # The text of the broker's TOML file.
  settings: ""
  # The volume of its identity and its messages.
  storage: 10Gi
  storageClass: ""
  serviceType: ClusterIP
  resources:
    requests: {cpu: 250m, memory: 256Mi}

# Applications, each with a proxy at 127.0.0.1:61613 and the service account <release>-<name>.
workloads: {}
#  web:
#    token: ...              # from `tenantry token create --issuer`; it holds no secret
#    container:              # any container, less its name
#      image: web
#    replicas: 1
#    audience: tenantry      # the issuer's --audience
#    broker: HOST:PORT       # by default, this release's
#    port: 61613

proxy:
  resources:
    requests: {cpu: 10m, memory: 16Mi}
