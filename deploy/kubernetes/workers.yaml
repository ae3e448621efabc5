# Headless, so that its name resolves to every ready worker. The server dials them all.
apiVersion: v1
kind: Service
metadata:
  name: sdnet-workers
spec:
  clusterIP: None
  selector: {app: sdnet-worker}
  ports: [{name: grpc, port: 7733}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sdnet-cpu
spec:
  replicas: 2
  serviceName: sdnet-workers
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: sdnet-worker, device: cpu}
  template:
    metadata:
      labels: {app: sdnet-worker, device: cpu}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch  # or each start would open sdnet's private files to the group
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: sdnet:cpu
          args: [serve-worker, --device, cpu, --port, "7733", --no-announce, --cache-size, 16G, --threads, "4"]
          env:
            - name: SDNET_KEY
              valueFrom: {secretKeyRef: {name: sdnet, key: key}}
          ports: [{name: grpc, containerPort: 7733}]
          readinessProbe: {tcpSocket: {port: grpc}, periodSeconds: 5}
          resources:
            requests: {cpu: "4", memory: 6Gi}
            limits: {memory: 6Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /data}]
  # A restarted pod keeps its weights and its probes.
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sdnet-cuda
spec:
  replicas: 0
  serviceName: sdnet-workers
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: sdnet-worker, device: cuda}
  template:
    metadata:
      labels: {app: sdnet-worker, device: cuda}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch  # or each start would open sdnet's private files to the group
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: sdnet:cuda
          args: [serve-worker, --device, cuda, --port, "7733", --no-announce, --cache-size, 16G]
          env:
            - name: SDNET_KEY
              valueFrom: {secretKeyRef: {name: sdnet, key: key}}
          ports: [{name: grpc, containerPort: 7733}]
          readinessProbe: {tcpSocket: {port: grpc}, periodSeconds: 5}
          resources:
            requests: {cpu: "2", memory: 6Gi}
            limits: {memory: 6Gi, nvidia.com/gpu: "1"}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /data}]
  # A restarted pod keeps its weights and its probes.
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
