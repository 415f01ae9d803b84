# Any pod's /metrics shows the whole deployment. Scraping more than one would count it twice.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: thinkserve
spec:
  selector:
    matchLabels:
      app.kubernetes.io/part-of: thinkserve
      ray.io/node-type: head
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: 15s
      scrapeTimeout: 10s
      relabelings:
        - {action: replace, targetLabel: job, replacement: thinkserve}
---
# Ray's and Serve's own series, which describe one node each.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: thinkserve-ray
spec:
  selector:
    matchLabels:
      app.kubernetes.io/part-of: thinkserve
  podMetricsEndpoints:
    - port: metrics
      interval: 30s
      relabelings:
        - {action: replace, targetLabel: job, replacement: thinkserve-ray}
        - {action: replace, targetLabel: ray_io_cluster, sourceLabels: [__meta_kubernetes_pod_label_ray_io_cluster]}
