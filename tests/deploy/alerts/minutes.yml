# For `promtool test rules`. In each case the instance `bad` must alert, though not too soon, and `good` must not.
rule_files: [../../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="bad", job="tenantry"}', values: 0x60}
      - {series: 'up{instance="good", job="tenantry"}', values: 1x60}
    alert_rule_test:
      - {alertname: TenantryDown, eval_time: 1m}
      - alertname: TenantryDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: bad, job: tenantry, severity: page}
            exp_annotations:
              summary: "bad does not answer. While a region is down, its leaves run out."
  - interval: 1m
    input_series:
      - {series: 'tenantry_healthy{instance="bad"}', values: 0x60}
      - {series: 'tenantry_healthy{instance="good"}', values: 1x60}
    alert_rule_test:
      - {alertname: TenantryUnhealthy, eval_time: 1m}
      - alertname: TenantryUnhealthy
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: bad, severity: page}
            exp_annotations:
              summary: "bad cannot do its job; /healthz says why."
  - interval: 1m
    input_series:
      - {series: 'tenantry_brokers_behind{instance="bad"}', values: 1x60}
      - {series: 'tenantry_brokers_behind{instance="good"}', values: 1 0x60}
    alert_rule_test:
      - {alertname: TenantryRevocationNotFetched, eval_time: 1m}
      - alertname: TenantryRevocationNotFetched
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: bad, severity: page}
            exp_annotations:
              summary: "A broker still admits a revoked node; `tenantry status` names the broker."
  - interval: 1m
    input_series:
      - {series: 'tenantry_brokers{instance="bad", state="lagging"}', values: 1x60}
      - {series: 'tenantry_brokers{instance="good", state="lagging"}', values: 1 1 0x60}
    alert_rule_test:
      - {alertname: TenantryBrokersLagging, eval_time: 4m}
      - alertname: TenantryBrokersLagging
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: bad, state: lagging, severity: page}
            exp_annotations:
              summary: "A broker does not enforce the newest tenant policies; `tenantry status` names it."
  - interval: 1m
    input_series:
      - {series: 'tenantry_brokers{instance="bad", state="too_old"}', values: 1x70}
      - {series: 'tenantry_brokers{instance="good", state="too_old"}', values: 1x10 0x60}
    alert_rule_test:
      - {alertname: TenantryBrokersTooOld, eval_time: 59m}
      - alertname: TenantryBrokersTooOld
        eval_time: 61m
        exp_alerts:
          - exp_labels: {instance: bad, state: too_old, severity: ticket}
            exp_annotations:
              summary: "A broker is too old for tenant policies, or has never run; `tenantry status` names it."
  - interval: 1m
    input_series:
      - {series: 'tenantry_key_conflicts{instance="bad"}', values: 0 0 1x9}
      - {series: 'tenantry_key_conflicts{instance="good"}', values: 0x60}
    alert_rule_test:
      - {alertname: TenantryKeyConflict, eval_time: 1m}
      - alertname: TenantryKeyConflict
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: bad, severity: page}
            exp_annotations:
              summary: "A global grants a region's name to a second key; `tenantry status` names the region."
  - interval: 1m
    input_series:
      - {series: 'tenantry_first_leaf_expiry_timestamp_seconds{instance="bad"}', values: 21600x60}
      - {series: 'tenantry_first_leaf_expiry_timestamp_seconds{instance="good"}', values: 40000x60}
      - {series: 'tenantry_leaf_ttl_seconds{instance="bad"}', values: 86400x60}
      - {series: 'tenantry_leaf_ttl_seconds{instance="good"}', values: 86400x60}
    alert_rule_test:
      - {alertname: TenantryNodeNotRenewing, eval_time: 4m}
      - alertname: TenantryNodeNotRenewing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: bad, severity: ticket}
            exp_annotations:
              summary: "A node has missed its renewal, or was shut down; `tenantry status` names it."
  - interval: 1m
    input_series:
      - {series: 'tenantry_global_up{instance="bad", global="g1"}', values: 0x60}
      - {series: 'tenantry_global_up{instance="good", global="g1"}', values: 1x60}
    alert_rule_test:
      - {alertname: TenantryGlobalUnreachable, eval_time: 9m}
      - alertname: TenantryGlobalUnreachable
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: bad, global: g1, severity: ticket}
            exp_annotations:
              summary: "bad exchanges no revocations with global g1."
  - interval: 1m
    input_series:
      - {series: 'tenantry_ca_expiry_timestamp_seconds{instance="bad"}', values: 170000x60}
      - {series: 'tenantry_ca_expiry_timestamp_seconds{instance="good"}', values: 180000x60}
      - {series: 'tenantry_leaf_ttl_seconds{instance="bad"}', values: 86400x60}
      - {series: 'tenantry_leaf_ttl_seconds{instance="good"}', values: 86400x60}
    alert_rule_test:
      - {alertname: TenantryCaNotRolledOver, eval_time: 9m}
      - alertname: TenantryCaNotRolledOver
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: bad, severity: ticket}
            exp_annotations:
              summary: "The CA of bad ends within two leaf lifetimes."
  - interval: 1m
    input_series:
      - {series: 'tenantry_ca_expiry_timestamp_seconds{instance="bad"}', values: 2592000x60}
      - {series: 'tenantry_ca_expiry_timestamp_seconds{instance="good"}', values: 2592000x60}
      - {series: 'tenantry_ca_under_company_root{instance="bad"}', values: 1x60}
      - {series: 'tenantry_ca_under_company_root{instance="good"}', values: 0x60}
    alert_rule_test:
      - {alertname: TenantryCompanyCaEnding, eval_time: 9m}
      - alertname: TenantryCompanyCaEnding
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: bad, severity: ticket}
            exp_annotations:
              summary: "The CA of bad ends within 30 days; run `tenantry region csr` and `adopt`."
  - interval: 1m
    input_series:
      - {series: 'tenantry_refusals_total{instance="bad"}', values: 0+600x60}
      - {series: 'tenantry_refusals_total{instance="good"}', values: 0+30x60}
    alert_rule_test:
      - {alertname: TenantryManyRefusals, eval_time: 9m}
      - alertname: TenantryManyRefusals
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: ticket}
            exp_annotations:
              summary: "bad refuses many requests; run `tenantry audit summarize`."
  - interval: 1m
    input_series:
      - {series: 'tenantry_dropped_connections_total{instance="bad"}', values: 0+1x60}
      - {series: 'tenantry_dropped_connections_total{instance="good"}', values: 0 5x60}
    alert_rule_test:
      - {alertname: TenantryDroppingConnections, eval_time: 14m}
      - alertname: TenantryDroppingConnections
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: ticket}
            exp_annotations:
              summary: "bad is at a limit on connections; its audit log names the address."
  - interval: 1m
    input_series:
      - {series: 'tenantry_leaf_expiry_timestamp_seconds{instance="bad"}', values: 21900x60}
      - {series: 'tenantry_leaf_expiry_timestamp_seconds{instance="good"}', values: 86400x60}
    alert_rule_test:
      - {alertname: TenantryBrokerLeafEnding, eval_time: 4m}
      - alertname: TenantryBrokerLeafEnding
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: bad, severity: page}
            exp_annotations:
              summary: "bad has missed its renewal, and will refuse clients when its leaf ends."
  - interval: 1m
    input_series:
      - {series: 'tenantry_broker_disk_full{instance="bad"}', values: 0 0 1x9}
      - {series: 'tenantry_broker_disk_full{instance="good"}', values: 0x60}
    alert_rule_test:
      - {alertname: TenantryBrokerDiskFull, eval_time: 1m}
      - alertname: TenantryBrokerDiskFull
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: bad, severity: page}
            exp_annotations:
              summary: "bad refuses persistent messages."
  - interval: 1m
    input_series:
      - {series: 'tenantry_broker_store_damaged{instance="bad"}', values: 0 0 1x9}
      - {series: 'tenantry_broker_store_damaged{instance="good"}', values: 0x60}
    alert_rule_test:
      - {alertname: TenantryBrokerStoreDamaged, eval_time: 1m}
      - alertname: TenantryBrokerStoreDamaged
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: bad, severity: page}
            exp_annotations:
              summary: "bad has a damaged store, and will not start again until it is repaired."
  - interval: 1m
    input_series:
      - {series: 'tenantry_broker_uplink_up{instance="bad", tenant="acme"}', values: 0x60}
      - {series: 'tenantry_broker_uplink_up{instance="good", tenant="acme"}', values: 1x60}
    alert_rule_test:
      - {alertname: TenantryBrokerUplinkDown, eval_time: 4m}
      - alertname: TenantryBrokerUplinkDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: bad, tenant: acme, severity: ticket}
            exp_annotations:
              summary: "Messages of tenant acme wait at bad."
  - interval: 1m
    input_series:
      - {series: 'tenantry_broker_denials_total{instance="bad"}', values: 0+600x60}
      - {series: 'tenantry_broker_denials_total{instance="good"}', values: 0+30x60}
    alert_rule_test:
      - {alertname: TenantryBrokerManyDenials, eval_time: 9m}
      - alertname: TenantryBrokerManyDenials
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: ticket}
            exp_annotations:
              summary: "bad denies many operations; run `tenantry audit summarize`."
  - interval: 1m
    input_series:
      - {series: 'tenantry_broker_connections{instance="bad", tenant="acme"}', values: 91x60}
      - {series: 'tenantry_broker_connections{instance="good", tenant="acme"}', values: 90x60}
      - {series: 'tenantry_broker_connections_limit{instance="bad", tenant="acme"}', values: 100x60}
      - {series: 'tenantry_broker_connections_limit{instance="good", tenant="acme"}', values: 100x60}
    alert_rule_test:
      - {alertname: TenantryTenantNearLimit, eval_time: 9m}
      - alertname: TenantryTenantNearLimit
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, tenant: acme, severity: ticket, limit: connections}
            exp_annotations:
              summary: "Tenant acme uses over 90% of its connections at bad."
  - interval: 1m
    input_series:
      - {series: 'tenantry_broker_subscriptions{instance="bad", tenant="acme"}', values: 91x60}
      - {series: 'tenantry_broker_subscriptions{instance="good", tenant="acme"}', values: 90x60}
      - {series: 'tenantry_broker_subscriptions_limit{instance="bad", tenant="acme"}', values: 100x60}
      - {series: 'tenantry_broker_subscriptions_limit{instance="good", tenant="acme"}', values: 100x60}
    alert_rule_test:
      - {alertname: TenantryTenantNearLimit, eval_time: 9m}
      - alertname: TenantryTenantNearLimit
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, tenant: acme, severity: ticket, limit: subscriptions}
            exp_annotations:
              summary: "Tenant acme uses over 90% of its subscriptions at bad."
  - interval: 1m
    input_series:
      - {series: 'tenantry_broker_destinations{instance="bad", tenant="acme"}', values: 91x60}
      - {series: 'tenantry_broker_destinations{instance="good", tenant="acme"}', values: 90x60}
      - {series: 'tenantry_broker_destinations_limit{instance="bad", tenant="acme"}', values: 100x60}
      - {series: 'tenantry_broker_destinations_limit{instance="good", tenant="acme"}', values: 100x60}
    alert_rule_test:
      - {alertname: TenantryTenantNearLimit, eval_time: 9m}
      - alertname: TenantryTenantNearLimit
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, tenant: acme, severity: ticket, limit: destinations}
            exp_annotations:
              summary: "Tenant acme uses over 90% of its destinations at bad."
  - interval: 1m
    input_series:
      - {series: 'tenantry_broker_held_bytes{instance="bad", tenant="acme"}', values: 91x60}
      - {series: 'tenantry_broker_held_bytes{instance="good", tenant="acme"}', values: 90x60}
      - {series: 'tenantry_broker_held_bytes_limit{instance="bad", tenant="acme"}', values: 100x60}
      - {series: 'tenantry_broker_held_bytes_limit{instance="good", tenant="acme"}', values: 100x60}
    alert_rule_test:
      - {alertname: TenantryTenantNearLimit, eval_time: 9m}
      - alertname: TenantryTenantNearLimit
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, tenant: acme, severity: ticket, limit: bytes}
            exp_annotations:
              summary: "Tenant acme uses over 90% of its bytes at bad."
  - interval: 1m
    input_series:
      - {series: 'tenantry_broker_received_total{instance="bad", tenant="acme"}', values: 0+5700x60}
      - {series: 'tenantry_broker_received_total{instance="good", tenant="acme"}', values: 0+5100x60}
      - {series: 'tenantry_broker_rate_limit{instance="bad", tenant="acme"}', values: 100x60}
      - {series: 'tenantry_broker_rate_limit{instance="good", tenant="acme"}', values: 100x60}
    alert_rule_test:
      - {alertname: TenantryTenantNearLimit, eval_time: 9m}
      - alertname: TenantryTenantNearLimit
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, tenant: acme, severity: ticket, limit: rate}
            exp_annotations:
              summary: "Tenant acme uses over 90% of its rate at bad."
  - interval: 1m
    input_series:
      - {series: 'tenantry_broker_dead_letters_total{instance="bad", tenant="acme"}', values: 0+1x60}
      - {series: 'tenantry_broker_dead_letters_total{instance="good", tenant="acme"}', values: 0 5x60}
    alert_rule_test:
      - {alertname: TenantryTenantDeadLetters, eval_time: 29m}
      - alertname: TenantryTenantDeadLetters
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: bad, tenant: acme, severity: ticket}
            exp_annotations:
              summary: "Messages of tenant acme keep becoming dead letters at bad."
