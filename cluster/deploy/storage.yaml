# Every Ray pod mounts the first two. Give them a storage class that offers ReadWriteMany and file locks, such as NFS 4.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: gemmsmith-runs}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 500Gi}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: gemmsmith-models}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 300Gi}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: gemmsmith-mlflow}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 200Gi}}
