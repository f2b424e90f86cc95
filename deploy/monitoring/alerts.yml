# Alerts for one cluster, whose jobs' names start with "braid". alerts.test.yml tests each.

groups:
  - name: braid
    rules:
      - alert: BraidNodeDown
        expr: up{job=~"braid.*"} == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is not responding to scrapes."

      - alert: BraidNodeCutOff
        expr: min by (node) (braid_node_reachable) == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "At least one peer can't reach node {{ $labels.node }}."

      - alert: BraidShardWithoutLeader
        expr: max by (shard) (braid_shard_leader) == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "Shard {{ $labels.shard }} has no leader, so its keys are unavailable."

      - alert: BraidFrequentElections
        expr: max by (shard) (changes(braid_shard_term[10m])) > 5
        labels: { severity: warning }
        annotations:
          summary: "Shard {{ $labels.shard }} has had more than 5 term changes in 10 minutes."

      - alert: BraidReplicaBehind
        expr: max by (shard, node) (braid_replica_lag_entries) > 10000
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Node {{ $labels.node }} is more than 10,000 log entries behind in shard {{ $labels.shard }}."

      - alert: BraidRequestsFailing
        expr: rate(braid_failed_requests_total[1m]) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Requests through {{ $labels.instance }} are failing."

      - alert: BraidSlowDisk
        expr: histogram_quantile(0.99, rate(braid_log_sync_duration_seconds_bucket[5m])) > 0.25
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Syncs on {{ $labels.instance }} take over 250 ms at the 99th percentile."

      - alert: BraidDiskFillingUp
        expr: predict_linear(braid_disk_room_bytes[30m], 4 * 3600) < 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "At the current rate, the disk of {{ $labels.instance }} will be full within four hours."

      - alert: BraidDiskFull
        expr: braid_disk_full == 1
        labels: { severity: critical }
        annotations:
          summary: "The disk of {{ $labels.instance }} is full. Trim streams, or free disk space."

      - alert: BraidDataDamaged
        expr: braid_disk_damaged == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has damaged data that its peers have not repaired."

      - alert: BraidDiskCorruptsData
        expr: increase(braid_disk_damage_reports_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} found damaged data in the last hour. Check its disk."

      - alert: BraidReplicasDiffer
        expr: increase(braid_replica_digest_mismatches_total[1h]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} found a digest mismatch between replicas of a shard. See its log."

      - alert: BraidConnectionsRunningOut
        expr: braid_connections / braid_connections_limit > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has used over 90% of its connection limit."

      - alert: BraidGroupFallingBehind
        expr: >
          max by (db, stream, group)
          (braid_group_lag_entries > 1000 and deriv(braid_group_lag_entries[5m]) > 0)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The lag of group {{ $labels.group }} on {{ $labels.stream }} keeps growing."

      - alert: BraidStreamsNotReported
        expr: braid_inventory_limit_hit + braid_inventory_failed > 0
        for: 10m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} omits some streams or groups from its metrics."
