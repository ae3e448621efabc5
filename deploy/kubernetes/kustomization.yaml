apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [server.yaml, workers.yaml]
images:
  - name: sdnet
    newName: registry.example.com/sdnet  # where you pushed the tags server, cpu and cuda
