# For `promtool test rules`. Each alert is first inactive, and then fires.

rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - series: up{job="braid-nodes", instance="a"}
        values: 1 0x20
      - series: up{job="other", instance="b"}
        values: 0x21
    alert_rule_test:
      - { alertname: BraidNodeDown, eval_time: 1m }
      - alertname: BraidNodeDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: warning, job: braid-nodes, instance: a }
            exp_annotations:
              summary: a is not responding to scrapes.

  - interval: 1m
    input_series:
      - series: braid_node_reachable{instance="a", node="2"}
        values: 0x20
      - series: braid_node_reachable{instance="b", node="2"}
        values: 1x20
    alert_rule_test:
      - { alertname: BraidNodeCutOff, eval_time: 1m }
      - alertname: BraidNodeCutOff
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: warning, node: "2" }
            exp_annotations:
              summary: At least one peer can't reach node 2.

  - interval: 1m
    input_series:
      - series: braid_shard_leader{instance="a", shard="1"}
        values: 0x20
      - series: braid_shard_leader{instance="b", shard="1"}
        values: 2x5 0x15
    alert_rule_test:
      - { alertname: BraidShardWithoutLeader, eval_time: 5m }
      - alertname: BraidShardWithoutLeader
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: critical, shard: "1" }
            exp_annotations:
              summary: Shard 1 has no leader, so its keys are unavailable.

  - interval: 1m
    input_series:
      - series: braid_shard_term{instance="a", shard="1"}
        values: 1+1x20
    alert_rule_test:
      - { alertname: BraidFrequentElections, eval_time: 3m }
      - alertname: BraidFrequentElections
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "1" }
            exp_annotations:
              summary: Shard 1 has had more than 5 term changes in 10 minutes.

  - interval: 1m
    input_series:
      - series: braid_replica_lag_entries{instance="a", shard="1", node="2"}
        values: 0+6000x20
    alert_rule_test:
      - { alertname: BraidReplicaBehind, eval_time: 5m }
      - alertname: BraidReplicaBehind
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, shard: "1", node: "2" }
            exp_annotations:
              summary: Node 2 is more than 10,000 log entries behind in shard 1.

  - interval: 15s
    input_series:
      - series: braid_failed_requests_total{instance="a"}
        values: 0 9x20 9+1x40
    alert_rule_test:
      - { alertname: BraidRequestsFailing, eval_time: 4m }
      - alertname: BraidRequestsFailing
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: Requests through a are failing.

  - interval: 1m
    input_series:
      - series: braid_log_sync_duration_seconds_bucket{instance="a", le="0.25"}
        values: 0+100x10 1000x20
      - series: braid_log_sync_duration_seconds_bucket{instance="a", le="1"}
        values: 0+100x31
      - series: braid_log_sync_duration_seconds_bucket{instance="a", le="+Inf"}
        values: 0+100x31
    alert_rule_test:
      - { alertname: BraidSlowDisk, eval_time: 10m }
      - alertname: BraidSlowDisk
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: Syncs on a take over 250 ms at the 99th percentile.

  - interval: 1m
    input_series:
      - series: braid_disk_room_bytes{instance="a"}
        values: 400-1x300
    alert_rule_test:
      - { alertname: BraidDiskFillingUp, eval_time: 2h }
      - alertname: BraidDiskFillingUp
        eval_time: 4h
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: At the current rate, the disk of a will be full within four hours.

  - interval: 1m
    input_series:
      - series: braid_disk_full{instance="a"}
        values: 0 0 1
    alert_rule_test:
      - { alertname: BraidDiskFull, eval_time: 1m }
      - alertname: BraidDiskFull
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: The disk of a is full. Trim streams, or free disk space.

  - interval: 1m
    input_series:
      - series: braid_disk_damaged{instance="a"}
        values: 0 0 1 1 1
      - series: braid_disk_damaged{instance="repaired"}
        values: 0 0 1 0 0
    alert_rule_test:
      - { alertname: BraidDataDamaged, eval_time: 2m }
      - alertname: BraidDataDamaged
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: a has damaged data that its peers have not repaired.

  - interval: 1m
    input_series:
      - series: braid_disk_damage_reports_total{instance="a"}
        values: 0x5 1x70
    alert_rule_test:
      - { alertname: BraidDiskCorruptsData, eval_time: 5m }
      - alertname: BraidDiskCorruptsData
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: a found damaged data in the last hour. Check its disk.
      - { alertname: BraidDiskCorruptsData, eval_time: 70m }

  - interval: 1m
    input_series:
      - series: braid_replica_digest_mismatches_total{instance="a"}
        values: 0x5 1x70
    alert_rule_test:
      - { alertname: BraidReplicasDiffer, eval_time: 5m }
      - alertname: BraidReplicasDiffer
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: a found a digest mismatch between replicas of a shard. See its log.
      - { alertname: BraidReplicasDiffer, eval_time: 70m }

  - interval: 1m
    input_series:
      - series: braid_connections{instance="a"}
        values: 80x10 95x10
      - series: braid_connections_limit{instance="a"}
        values: 100x21
    alert_rule_test:
      - { alertname: BraidConnectionsRunningOut, eval_time: 10m }
      - alertname: BraidConnectionsRunningOut
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: a has used over 90% of its connection limit.

  - interval: 1m
    input_series:
      - series: braid_group_lag_entries{db="0", stream="s", group="slow"}
        values: 0+500x20
      - series: braid_group_lag_entries{db="0", stream="s", group="catching-up"}
        values: 90000-500x20
    alert_rule_test:
      - { alertname: BraidGroupFallingBehind, eval_time: 10m }
      - alertname: BraidGroupFallingBehind
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, db: "0", stream: s, group: slow }
            exp_annotations:
              summary: The lag of group slow on s keeps growing.

  - interval: 1m
    input_series:
      - series: braid_inventory_limit_hit{instance="a"}
        values: 1x20
      - series: braid_inventory_failed{instance="a"}
        values: 0x20
    alert_rule_test:
      - { alertname: BraidStreamsNotReported, eval_time: 5m }
      - alertname: BraidStreamsNotReported
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: info, instance: a }
            exp_annotations:
              summary: a omits some streams or groups from its metrics.
