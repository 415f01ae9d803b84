# Apart from the overlays, because it needs the Prometheus Operator's CRDs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - alerts.yaml
  - podmonitors.yaml
configMapGenerator:
  - name: thinkserve-dashboard
    files: [thinkserve.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels:
        grafana_dashboard: "1" # What Grafana's sidecar looks for.
