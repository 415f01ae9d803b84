# `spec` is also a plain Prometheus rule file. One `instance` is one Ray cluster; an upgrade has two.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: thinkserve
spec:
  groups:
    - name: thinkserve
      rules:
        - alert: ThinkserveNotScraped
          expr: absent(up{job="thinkserve"})
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: Prometheus finds no thinkserve head pod.
            description: No other alert can fire. Check the RayService and the PodMonitor.

        - alert: ThinkserveDown
          expr: |
            count by (namespace) (up{job="thinkserve"})
            unless on (namespace)
            min by (namespace, instance, group) (thinkserve_engine_up{job="thinkserve", role!="prefill"}) == 1
            unless on (namespace)
            (
              max_over_time(thinkserve_model_state{job="thinkserve", state="asleep"}[20m]) == 1
              and thinkserve_model_state{job="thinkserve", state="asleep"}
            )
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No group in {{ $labels.namespace }} can generate.
            description: Unless the weights are loading, look at the Engine logs and at pending pods.

        - alert: ThinkserveRankDown
          expr: thinkserve_engine_up{job="thinkserve"} == 0
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: Rank {{ $labels.rank }} of group {{ $labels.group }} does not answer.
            description: Serve lists the rank, but a Gateway cannot reach it. Check its node and the network.

        # Only a server with a models section has this series. A large model takes minutes to load.
        - alert: ThinkserveModelDown
          expr: |
            min by (namespace, model_name) (
              sum by (namespace, model_name, gateway) (thinkserve_model_state{job="thinkserve", state=~"loading|failed"})
            ) == 1
          for: 20m
          labels: {severity: critical}
          annotations:
            summary: No Gateway in {{ $labels.namespace }} can serve {{ $labels.model_name }}.
            description: It has failed, or is slow to load. Look at its Engine logs and at pending pods.

        # Only a server with prefill groups has the role label.
        - alert: ThinkservePrefillGroupsDown
          expr: |
            count by (namespace, model_name, instance) (thinkserve_engine_up{job="thinkserve", role="decode"})
            unless on (namespace, model_name, instance)
            min by (namespace, model_name, instance, group) (thinkserve_engine_up{job="thinkserve", role="prefill"}) == 1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: No prefill group in {{ $labels.namespace }}{{ with $labels.model_name }} ({{ . }}){{ end }} is up.
            description: Requests are served, but long prompts slow the other streams. Look at the PrefillEngine logs and at pending pods.

        # One death of a prefill group sends its prompts back at once, and passes before this fires.
        - alert: ThinkservePrefillsRecomputed
          expr: |
            sum by (namespace, model_name) (rate(thinkserve_prefills_total{job="thinkserve", where="recomputed"}[5m]))
            /
            sum by (namespace, model_name) (rate(thinkserve_prefills_total{job="thinkserve", where!="local"}[5m]))
            > 0.1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value | humanizePercentage }} of the prompts that go to prefill groups in {{ $labels.namespace }}{{ with $labels.model_name }} ({{ . }}){{ end }} are computed again."
            description: A prefill or its transfer fails. The dashboard shows NIXL's failures. Check the network between the groups.

        - alert: ThinkserveRankBehind
          expr: |
            thinkserve_scheduler_config_version{job="thinkserve"}
            < on (namespace, model_name, instance, role) group_left ()
            max by (namespace, model_name, instance, role) (thinkserve_scheduler_config_version{job="thinkserve"})
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: Rank {{ $labels.rank }} of group {{ $labels.group }} is still on scheduler version {{ $value }}.
            description: Ranks catch up unaided, so this one is stuck or the Controller is down.

        # Sooner than cluster.stall_timeout_s (300), when the restart takes the series away.
        - alert: ThinkserveGroupStalled
          expr: |
            max by (namespace, instance, group) (thinkserve_engine_silence_seconds{job="thinkserve"}) > 60
          labels: {severity: warning}
          annotations:
            summary: Group {{ $labels.group }} has finished no step for {{ $value | humanizeDuration }}.
            description: It restarts at cluster.stall_timeout_s. If this recurs, check the GPUs and the RDMA links.

        # A restarted group has a new name. So has one that has slept.
        - alert: ThinkserveGroupsRestarting
          expr: |
            count by (namespace, model_name, instance) (
              count by (namespace, model_name, instance, group) (last_over_time(thinkserve_engine_up{job="thinkserve"}[1h]))
              unless
              count by (namespace, model_name, instance, group) (thinkserve_engine_up{job="thinkserve"})
            ) >= 3
            unless on (namespace, model_name, instance)
            max_over_time(thinkserve_model_state{job="thinkserve", state="asleep"}[1h]) == 1
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value }} groups in {{ $labels.namespace }}{{ with $labels.model_name }} ({{ . }}){{ end }} have gone in the last hour."
            description: Unless you redeployed or scaled down, the Engine logs give each cause.

        # Each audit is judged at the threshold that was in force for it, so it is new evidence.
        # The limit is a share of the requests that could exit, so that the others hide nothing.
        # Five changed answers more than the limit allows keep a few unlucky audits from firing it.
        # An hour catches a sharp change, and a day catches light traffic.
        # The last two clauses add up the estimated changes of every kind of exit. Those for load
        # count against the autopilot's limit, unless the tenant has a limit of its own.
        # Each tenant is judged apart, so that one's good answers hide none of another's.
        - alert: ThinkserveAnswersChanging
          expr: |
            (
              sum by (namespace, model_name, tenant) (increase(thinkserve_adaptive_audits_total{job="thinkserve", result="changed"}[1h]))
              > 5 +
              sum by (namespace, model_name, tenant) (increase(thinkserve_adaptive_audits_could_exit_total{job="thinkserve"}[1h]))
              * max by (namespace, model_name, tenant) (thinkserve_adaptive_max_changed{job="thinkserve"})
            )
            or
            (
              sum by (namespace, model_name, tenant) (increase(thinkserve_adaptive_audits_total{job="thinkserve", result="changed"}[24h]))
              > 5 +
              sum by (namespace, model_name, tenant) (increase(thinkserve_adaptive_audits_could_exit_total{job="thinkserve"}[24h]))
              * max by (namespace, model_name, tenant) (thinkserve_adaptive_max_changed{job="thinkserve"})
            )
            or
            (
              sum by (namespace, model_name, tenant) (increase(thinkserve_adaptive_estimated_changes_total{job="thinkserve", reason!="load"}[1h]))
              > 5 +
              sum by (namespace, model_name, tenant) (increase(thinkserve_adaptive_requests_could_exit_total{job="thinkserve"}[1h]))
              * max by (namespace, model_name, tenant) (thinkserve_adaptive_max_changed{job="thinkserve"})
            )
            or
            (
              sum by (namespace, model_name, tenant) (increase(thinkserve_adaptive_estimated_changes_total{job="thinkserve"}[1h]))
              > 5 + (
                sum by (namespace, model_name, tenant) (increase(thinkserve_adaptive_requests_could_exit_total{job="thinkserve"}[1h]))
                * max by (namespace, model_name, tenant) (thinkserve_adaptive_own_max_changed{job="thinkserve"} > 0)
                or
                sum by (namespace, model_name, tenant) (increase(thinkserve_adaptive_requests_could_exit_total{job="thinkserve"}[1h]))
                * on (namespace, model_name) group_left ()
                max by (namespace, model_name) (max_over_time(thinkserve_autopilot_max_changed{job="thinkserve"}[1h]))
              )
              and
              sum by (namespace, model_name, tenant) (increase(thinkserve_adaptive_estimated_changes_total{job="thinkserve", reason="load"}[1h])) > 0
            )
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Early exits in {{ $labels.namespace }}{{ with $labels.model_name }} ({{ . }}){{ end }}{{ with $labels.tenant }} for {{ . }}{{ end }} have changed more answers than max_changed allows.
            description: "`thinkserve adaptive get` shows which exits. Thresholds and caps tighten unaided, and sooner with a higher audit_share. Deadlines are the clients' own."

        # Tokens that probes generate or prefill, for each that a client gets. A healthy dense model
        # stays under 0.05 and a hybrid one under 0.08, before the prefill of answers after exits.
        # With no models section, only vLLM's series have model_name, so the plain sum is the match.
        - alert: ThinkserveProbesCostly
          expr: |
            sum by (namespace, model_name) (
              rate(thinkserve_adaptive_probe_tokens_total{job="thinkserve"}[15m])
              or
              label_replace(rate(thinkserve_adaptive_probe_prefill_tokens_total{job="thinkserve"}[15m]), "part", "prefill", "", "")
            )
            /
            (
              sum by (namespace, model_name) (rate(vllm:generation_tokens_total{job="thinkserve"}[15m]))
              or
              sum by (namespace) (rate(vllm:generation_tokens_total{job="thinkserve"}[15m]))
            )
            > 0.12
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Probes in {{ $labels.namespace }}{{ with $labels.model_name }} ({{ . }}){{ end }} add {{ $value | humanizePercentage }} to the tokens that engines compute for replies.
            description: The dashboard's Probe cost shows which part. For prefill, check that prefix caching is on. Otherwise raise adaptive_compute.token_interval, or use the answer method.

        - alert: ThinkserveProbesSlow
          expr: |
            histogram_quantile(0.9, sum by (namespace, model_name, le) (
              rate(thinkserve_adaptive_probe_latency_seconds_bucket{job="thinkserve"}[15m])
            )) > 10
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: One probe in ten in {{ $labels.namespace }}{{ with $labels.model_name }} ({{ . }}){{ end }} takes over 10 s.
            description: Exits come late and save less. Raise cluster.probe_slots, and check that prefix caching is on.

        - alert: ThinkserveRejectingRequests
          expr: sum by (namespace, model_name) (rate(vllm:admission_rejections_total{job="thinkserve"}[2m])) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: thinkserve in {{ $labels.namespace }}{{ with $labels.model_name }} ({{ . }}){{ end }} keeps answering 503 because its queue is full.
            description: Add groups, or raise gateway.max_requests if longer waits are acceptable.

        # A stream that fails has status 200, so the errors do not come from http_requests_total.
        # Clients' own mistakes count on neither side, or a flood of them would hide an outage.
        # Background work that finds no room gets a 503, but it is meant to wait.
        - alert: ThinkserveRequestsFailing
          expr: |
            sum by (namespace) (
              rate(thinkserve_request_errors_total{job="thinkserve", kind=~"unavailable|internal"}[2m])
              or
              -rate(thinkserve_background_refusals_total{job="thinkserve"}[2m])
            )
            /
            sum by (namespace) (rate(http_requests_total{job="thinkserve", status!="4xx", handler!~"/admin/.*"}[2m]))
            > 0.05
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $value | humanizePercentage }} of the requests in {{ $labels.namespace }} fail."
            description: The dashboard gives the kind. Unavailable means no group or a full queue; for internal, read the Gateway and Engine logs.

        - alert: ThinkserveFatalRequest
          expr: sum by (namespace) (increase(thinkserve_request_errors_total{job="thinkserve", kind="fatal"}[15m])) > 0
          labels: {severity: warning}
          annotations:
            summary: A request in {{ $labels.namespace }} was present at two engine deaths.
            description: It may be what kills them. The Engine logs give each cause, and the access log gives the client.

        - alert: ThinkserveGatewayDown
          expr: thinkserve_gateway_up{job="thinkserve"} == 0
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: Gateway {{ $labels.gateway }} does not answer.
            description: Serve lists it, but another Gateway cannot reach it, so its errors are not counted. Check its node and the network.

        - alert: ThinkserveTargetUnmet
          expr: max by (namespace, model_name, reason) (avg_over_time(thinkserve_autopilot_unmet{job="thinkserve"}[2m])) > 0.5
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: The autopilot in {{ $labels.namespace }}{{ with $labels.model_name }} ({{ . }}){{ end }} cannot hold its targets ({{ $labels.reason }}).
            description: "`thinkserve autopilot get` says why, and what would help."

        - alert: ThinkserveTenantsFileBroken
          expr: min by (namespace) (thinkserve_tenants_file_ok{job="thinkserve"}) == 0
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: A Gateway in {{ $labels.namespace }} refuses the tenants file.
            description: "The last good one stays in force, so a key that you revoked may still work. `thinkserve tenants get` gives the cause."
