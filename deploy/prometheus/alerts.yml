# For services that are scraped under job names that start with "tenantry".
groups:
  - name: tenantry-services
    rules:
      - alert: TenantryDown
        expr: up{job=~"tenantry.*"} == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} does not answer. While a region is down, its leaves run out."
      - alert: TenantryUnhealthy
        expr: tenantry_healthy == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} cannot do its job; /healthz says why."
      - alert: TenantryRevocationNotFetched
        expr: tenantry_brokers_behind > 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "A broker still admits a revoked node; `tenantry status` names the broker."
      - alert: TenantryBrokersLagging
        expr: tenantry_brokers{state=~"lagging|ahead"} > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "A broker does not enforce the newest tenant policies; `tenantry status` names it."
      - alert: TenantryBrokersTooOld
        expr: tenantry_brokers{state="too_old"} > 0
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "A broker is too old for tenant policies, or has never run; `tenantry status` names it."
      - alert: TenantryBrokersNotEnforcing
        expr: tenantry_brokers{state="not_enforcing"} > 0
        for: 7d
        labels: {severity: ticket}
        annotations:
          summary: "A broker has not enforced policy for a week; `tenantry status` names it."
      - alert: TenantryKeyConflict
        expr: tenantry_key_conflicts > 0
        labels: {severity: page}
        annotations:
          summary: "A global grants a region's name to a second key; `tenantry status` names the region."
      - alert: TenantryNodeNotRenewing
        expr: tenantry_first_leaf_expiry_timestamp_seconds - time() < tenantry_leaf_ttl_seconds / 4
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "A node has missed its renewal, or was shut down; `tenantry status` names it."
      - alert: TenantryGlobalUnreachable
        expr: tenantry_global_up == 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} exchanges no revocations with global {{ $labels.global }}."
      - alert: TenantryCaNotRolledOver
        expr: tenantry_ca_expiry_timestamp_seconds - time() < 2 * tenantry_leaf_ttl_seconds
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "The CA of {{ $labels.instance }} ends within two leaf lifetimes."
      - alert: TenantryCompanyCaEnding
        expr: tenantry_ca_expiry_timestamp_seconds - time() < 30 * 86400 and tenantry_ca_under_company_root == 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "The CA of {{ $labels.instance }} ends within 30 days; run `tenantry region csr` and `adopt`."
      - alert: TenantryManyRefusals
        expr: rate(tenantry_refusals_total[10m]) > 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} refuses many requests; run `tenantry audit summarize`."
      - alert: TenantryDroppingConnections
        expr: rate(tenantry_dropped_connections_total[10m]) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} is at a limit on connections; its audit log names the address."
  - name: tenantry-broker
    rules:
      - alert: TenantryBrokerLeafEnding
        expr: tenantry_leaf_expiry_timestamp_seconds - time() < 6 * 3600 # a quarter of the default lifetime
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} has missed its renewal, and will refuse clients when its leaf ends."
      - alert: TenantryBrokerDiskFull
        expr: tenantry_broker_disk_full == 1
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} refuses persistent messages."
      - alert: TenantryBrokerStoreDamaged
        expr: tenantry_broker_store_damaged == 1
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} has a damaged store, and will not start again until it is repaired."
      - alert: TenantryBrokerUplinkDown
        expr: tenantry_broker_uplink_up == 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "Messages of tenant {{ $labels.tenant }} wait at {{ $labels.instance }}."
      - alert: TenantryBrokerNotEnforcing
        expr: tenantry_broker_enforcing == 0
        for: 7d
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} has not enforced policy for a week."
      - alert: TenantryBrokerManyDenials
        expr: rate(tenantry_broker_denials_total[10m]) > 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} denies many operations; run `tenantry audit summarize`."
  - name: tenantry-tenants
    rules:
      - alert: TenantryTenantNearLimit
        expr: tenantry_broker_connections / tenantry_broker_connections_limit > 0.9
        for: 10m
        labels: {severity: ticket, limit: connections}
        annotations:
          summary: "Tenant {{ $labels.tenant }} uses over 90% of its connections at {{ $labels.instance }}."
      - alert: TenantryTenantNearLimit
        expr: tenantry_broker_subscriptions / tenantry_broker_subscriptions_limit > 0.9
        for: 10m
        labels: {severity: ticket, limit: subscriptions}
        annotations:
          summary: "Tenant {{ $labels.tenant }} uses over 90% of its subscriptions at {{ $labels.instance }}."
      - alert: TenantryTenantNearLimit
        expr: tenantry_broker_destinations / tenantry_broker_destinations_limit > 0.9
        for: 10m
        labels: {severity: ticket, limit: destinations}
        annotations:
          summary: "Tenant {{ $labels.tenant }} uses over 90% of its destinations at {{ $labels.instance }}."
      - alert: TenantryTenantNearLimit
        expr: tenantry_broker_held_bytes / tenantry_broker_held_bytes_limit > 0.9
        for: 10m
        labels: {severity: ticket, limit: bytes}
        annotations:
          summary: "Tenant {{ $labels.tenant }} uses over 90% of its bytes at {{ $labels.instance }}."
      - alert: TenantryTenantNearLimit
        expr: rate(tenantry_broker_received_total[5m]) / tenantry_broker_rate_limit > 0.9
        for: 10m
        labels: {severity: ticket, limit: rate}
        annotations:
          summary: "Tenant {{ $labels.tenant }} uses over 90% of its rate at {{ $labels.instance }}."
      - alert: TenantryTenantDeadLetters
        expr: rate(tenantry_broker_dead_letters_total[10m]) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "Messages of tenant {{ $labels.tenant }} keep becoming dead letters at {{ $labels.instance }}."
