apiVersion: v2
name: tenantry
description: A region on PostgreSQL, a broker, and workloads that enrol by their service accounts
version: 0.1.0
appVersion: 0.1.0
# The proxy is a sidecar container.
kubeVersion: ">=1.29.0-0"
