# One group for each role, marked by a custom resource of its name, which the `kuberay` preset asks for.
# Every group starts empty: Ray's autoscaler adds a pod for each placement group that waits. Needs KubeRay 1.6.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: gemmsmith}
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token} # KubeRay keeps the token in a secret named after the cluster.
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams: {num-cpus: "0", dashboard-host: 0.0.0.0} # The drivers run here, and no actors.
    template:
      spec: &pod
        securityContext: {runAsNonRoot: true, fsGroup: 1000}
        volumes:
          - {name: runs, persistentVolumeClaim: {claimName: gemmsmith-runs}}
          - {name: models, persistentVolumeClaim: {claimName: gemmsmith-models}}
          - {name: shared-memory, emptyDir: {medium: Memory}} # The default 64 MB breaks tensor parallelism.
        containers:
          - &container
            name: ray
            image: gemmsmith
            env:
              - {name: MLFLOW_TRACKING_URI, value: "http://gemmsmith-mlflow:5000"}
            envFrom:
              - secretRef: {name: model-hub, optional: true}
            volumeMounts:
              - {name: runs, mountPath: /runs}
              - {name: models, mountPath: /models}
              - {name: shared-memory, mountPath: /dev/shm}
            resources: {limits: {cpu: "4", memory: 32Gi}}
  workerGroupSpecs:
    - groupName: learner
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {resources: '"{\"learner\": 1}"'}
      template:
        spec:
          <<: *pod
          containers:
            - <<: *container
              resources: {limits: {cpu: "48", memory: 768Gi, nvidia.com/gpu: "8"}}
    - groupName: rollout
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {resources: '"{\"rollout\": 1}"'}
      template:
        spec:
          <<: *pod
          containers:
            - <<: *container
              resources: {limits: {cpu: "24", memory: 256Gi, nvidia.com/gpu: "4"}} # At least rollout.tensor_parallel.
    - groupName: reward
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {resources: '"{\"reward\": 1, \"accelerator_type:H100\": 1}"'}
      template:
        spec:
          <<: *pod
          # The card being tuned for, whole: no MIG slices, and no time slicing.
          nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
          containers:
            - <<: *container
              resources: {limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}}
    - groupName: compile
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {resources: '"{\"compile\": 1}"'}
      template:
        spec:
          <<: *pod
          containers:
            - <<: *container
              resources: {limits: {cpu: "16", memory: 64Gi}}
