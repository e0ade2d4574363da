# Runs the image that Dockerfile builds. Push it to your registry and put its name below.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: selfjig
spec:
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: selfjig}
  template:
    metadata:
      labels: {app: selfjig}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8501"
        prometheus.io/path: /monitoring/prometheus/metrics
    spec:
      automountServiceAccountToken: false
      # The server has no SIGTERM handler. As PID 1 it would ignore the signal, and here it is not PID 1.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: 45
      containers:
        - name: serving
          image: selfjig-model:1
          # A client looks up the headless Service again when a connection closes, and so finds new pods.
          args: [--grpc_channel_arguments=grpc.max_connection_age_ms=60000]
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: rest, containerPort: 8501}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 6Gi}
          # The metadata answers only once a version is loaded; the status page answers while it is still loading.
          startupProbe:
            httpGet: {path: /v1/models/selfjig/metadata, port: rest}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /v1/models/selfjig/metadata, port: rest}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 10
          lifecycle:
            preStop: # lets the Service stop sending, and running requests finish
              exec: {command: [sleep, "15"]}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: selfjig
spec:
  type: ClusterIP
  selector: {app: selfjig}
  ports:
    - {name: grpc, port: 8500, targetPort: grpc}
    - {name: rest, port: 8501, targetPort: rest}
---
# One DNS address for each ready pod. Through the Service above, a gRPC connection would stay on one pod.
#   selfjig predict photos --server selfjig-headless:8500
apiVersion: v1
kind: Service
metadata:
  name: selfjig-headless
spec:
  clusterIP: None
  selector: {app: selfjig}
  ports:
    - {name: grpc, port: 8500, targetPort: grpc}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: selfjig
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: selfjig}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: selfjig
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: selfjig}
