# Downloads the model once, so that the ranks and replicas do not each fetch it. For a gated model, first:
#   kubectl create secret generic model-hub --from-literal=HF_TOKEN=...
apiVersion: batch/v1
kind: Job
metadata: {name: gemmsmith-model-cache}
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: OnFailure
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: download
          image: gemmsmith
          command: [hf, download, HuggingFaceTB/SmolLM2-135M-Instruct] # The config's policy.model.
          envFrom:
            - secretRef: {name: model-hub, optional: true}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: gemmsmith-models}}
