# It has no login, so it is offered only inside the cluster:  kubectl port-forward service/gemmsmith-mlflow 5000
apiVersion: apps/v1
kind: Deployment
metadata: {name: gemmsmith-mlflow}
spec:
  replicas: 1
  strategy: {type: Recreate} # SQLite takes one server.
  selector: {matchLabels: {app: gemmsmith-mlflow}}
  template:
    metadata: {labels: {app: gemmsmith-mlflow}}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: mlflow
          image: gemmsmith
          command:
            - mlflow
            - server
            - --host=0.0.0.0
            - --port=5000
            - --workers=2
            - --allowed-hosts=gemmsmith-mlflow:5000,localhost:*,127.0.0.1:*
            - --backend-store-uri=sqlite:////mlflow/mlflow.db
            - --artifacts-destination=/mlflow/artifacts
          env:
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
          ports:
            - {containerPort: 5000}
          readinessProbe:
            httpGet: {path: /health, port: 5000}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: mlflow, mountPath: /mlflow}
      volumes:
        - {name: mlflow, persistentVolumeClaim: {claimName: gemmsmith-mlflow}}
---
apiVersion: v1
kind: Service
metadata: {name: gemmsmith-mlflow}
spec:
  selector: {app: gemmsmith-mlflow}
  ports:
    - {port: 5000}
