# For `promtool test rules`. In each case the instance `bad` must alert, though not too soon, and `good` must not.
rule_files: [../../../deploy/prometheus/alerts.yml]
evaluation_interval: 6h
tests:
  - interval: 6h
    input_series:
      - {series: 'tenantry_brokers{instance="bad", state="not_enforcing"}', values: 1x30}
      - {series: 'tenantry_brokers{instance="good", state="not_enforcing"}', values: 0x30}
    alert_rule_test:
      - {alertname: TenantryBrokersNotEnforcing, eval_time: 6d}
      - alertname: TenantryBrokersNotEnforcing
        eval_time: 7d6h
        exp_alerts:
          - exp_labels: {instance: bad, state: not_enforcing, severity: ticket}
            exp_annotations:
              summary: "A broker has not enforced policy for a week; `tenantry status` names it."
  - interval: 6h
    input_series:
      - {series: 'tenantry_broker_enforcing{instance="bad"}', values: 0x30}
      - {series: 'tenantry_broker_enforcing{instance="good"}', values: 1x30}
    alert_rule_test:
      - {alertname: TenantryBrokerNotEnforcing, eval_time: 6d}
      - alertname: TenantryBrokerNotEnforcing
        eval_time: 7d6h
        exp_alerts:
          - exp_labels: {instance: bad, severity: ticket}
            exp_annotations:
              summary: "bad has not enforced policy for a week."
