apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - model-cache.yaml
  - rayservice.yaml
images:
  # Add `newName` to say where you pushed the image.
  - name: thinkserve
    newTag: 0.1.0
