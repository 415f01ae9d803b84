# The workers' weights and compiled code, so that a new pod neither downloads nor compiles again.
# Workers on several nodes share it. With no storage that allows this, add components/one-worker.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: thinkserve-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 50Gi
