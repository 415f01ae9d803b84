# The workers' Hugging Face cache, so that a new pod does not download the weights again.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: thinkserve-models
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 50Gi
