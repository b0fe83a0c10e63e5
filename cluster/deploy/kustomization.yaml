# Name your image here, then:  kubectl apply -k cluster/deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - storage.yaml
  - model-cache.yaml
  - mlflow.yaml
  - raycluster.yaml
  # - rayjob.yaml
images:
  - name: gemmsmith
    newName: registry.example.com/gemmsmith
    newTag: 0.2.0
configurations:
  - image-paths.yaml
