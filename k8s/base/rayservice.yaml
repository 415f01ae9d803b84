# What every deployment shares. An overlay adds `serveConfigV2` and the workers' resources.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: thinkserve
spec:
  # The default, NewCluster, starts a second cluster before it stops the first. With no spare
  # GPUs the second would wait for ever. docs/guides/kubernetes.md says how to upgrade with None.
  upgradeStrategy:
    type: None
  # Token streams stay off the pod that runs Ray's control plane.
  excludeHeadPodFromServeSvc: true
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    # KubeRay ignores a change to a RayService's `replicas`. Pods follow the groups instead: the
    # autoscaler adds them for ranks that have no GPUs, and removes those that have become empty.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
      env:
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}
      securityContext:
        allowPrivilegeEscalation: false

    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
      template:
        metadata:
          labels:
            app.kubernetes.io/part-of: thinkserve
        spec:
          # Or a Service named `vllm` would set VLLM_PORT.
          enableServiceLinks: false
          terminationGracePeriodSeconds: 360
          containers:
            - name: ray-head
              image: thinkserve
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
              env:
                # Keys come from the environment, because Serve logs an application's `args`.
                - &admin-key
                  name: THINKSERVE_ADMIN_KEY
                  valueFrom:
                    secretKeyRef: {name: thinkserve, key: admin-key}
                - &api-key
                  name: VLLM_API_KEY
                  valueFrom:
                    secretKeyRef: {name: thinkserve, key: api-key}
                # For pods with no Gateway. Serve's own proxy makes a Ray message of every chunk.
                - &haproxy {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                # HAProxy reloads when a Gateway comes or goes. Open streams may last this long
                # after that, where Ray's default would cut a chain of thought after two minutes.
                - &long-streams {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "7200"}
                # Ray has no variables for these options, so they follow this one's value. With
                # splicing, HAProxy misses a client that gives up, whose request keeps its slot,
                # and each chunk costs more to pass on and to read.
                - &options
                  name: RAY_SERVE_HAPROXY_BALANCE_ALGORITHM
                  value: |-
                    leastconn
                      no option splice-request
                      no option splice-response
                      option forwardfor
                # Above gateway.max_requests. A full HAProxy would fail the readiness probe too.
                - &connections {name: RAY_SERVE_HAPROXY_MAXCONN, value: "7500"}
                # More threads than its traffic needs only cost HAProxy time in waking them.
                - &threads {name: RAY_SERVE_HAPROXY_NBTHREAD, value: "2"}
                # Lets a Gateway listen on HAProxy's port, and take its pod's connections.
                - &shared-port {name: SERVE_SOCKET_REUSE_PORT_ENABLED, value: "1"}
                # A frozen Gateway would otherwise hold its pod's port until its drain timed out.
                - &force-stop {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
                # Ray's default ranks the engines below its own agents for the CPU.
                - &priority {name: RAY_worker_niceness, value: "0"}
                # Each of these otherwise runs ten times a second, busy or not.
                - &control-loop {name: RAY_SERVE_CONTROL_LOOP_INTERVAL_S, value: "0.5"}
                - &export {name: RAY_SERVE_METRICS_EXPORT_INTERVAL_MS, value: "2000"}
                - &report {name: RAY_raylet_report_resources_period_milliseconds, value: "1000"}
                - &log-search {name: RAY_LOG_MONITOR_MANY_FILES_THRESHOLD, value: "0"}
                # The dashboard otherwise walks every process's memory map each five seconds.
                - &node-stats {name: REPORTER_UPDATE_INTERVAL_MS, value: "15000"}
                - &own-stats {name: METRICS_RECORD_INTERVAL_S, value: "30"}
                - &hf-token
                  name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: huggingface, key: token, optional: true}
                # Above cluster.drain_timeout_s (300), and below the pod's grace period.
                - &drain {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "330"}
                # A CUDA image asks for all of its node's GPUs, whatever the pod's limits.
                - {name: NVIDIA_VISIBLE_DEVICES, value: void}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              securityContext:
                allowPrivilegeEscalation: false
              # These ask whether Ray lives, never whether the model has loaded.
              startupProbe: &startup
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 120
              livenessProbe: &liveness
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 10
                timeoutSeconds: 10
                failureThreshold: 30
              # KubeRay deploys the application only once the head is ready.
              readinessProbe:
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 10

    workerGroupSpecs:
      - groupName: engines
        replicas: 1
        minReplicas: 1
        # Only a ceiling, with room for eight groups. It is high because a change is ignored too.
        maxReplicas: 8
        rayStartParams: {}
        template:
          metadata:
            labels:
              app.kubernetes.io/part-of: thinkserve
          spec:
            automountServiceAccountToken: false
            enableServiceLinks: false
            terminationGracePeriodSeconds: 360
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            volumes:
              - name: models
                persistentVolumeClaim: {claimName: thinkserve-models}
            containers:
              - name: ray-worker
                image: thinkserve
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: metrics, containerPort: 8080}
                env:
                  - *admin-key
                  - *api-key
                  - *hf-token
                  - *drain
                  - *haproxy
                  - *long-streams
                  - *options
                  - *connections
                  - *threads
                  - *shared-port
                  - *force-stop
                  - *priority
                  - *control-loop
                  - *export
                  - *report
                  - *log-search
                  - *node-stats
                  - *own-stats
                  - {name: HF_HOME, value: /models}
                  - {name: VLLM_CACHE_ROOT, value: /models/compiled}
                  # vLLM's own 600 s does not cover a first compilation, or another rank's download.
                  - {name: VLLM_ENGINE_READY_TIMEOUT_S, value: "7200"}
                volumeMounts:
                  - {name: models, mountPath: /models}
                securityContext:
                  allowPrivilegeEscalation: false
                startupProbe: *startup
                livenessProbe: *liveness
                # Passes once this pod's HAProxy has known a Gateway, and fails while the pod drains.
                readinessProbe:
                  httpGet: {path: /-/healthz, port: serve}
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 2
