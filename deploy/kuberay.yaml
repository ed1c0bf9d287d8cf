# A starting point for KubeRay 1.6 or later. It has not been run. See docs/operate.md.
#   kubectl create secret generic taskbay --from-literal=token="$(openssl rand -hex 24)"
#   kubectl create secret generic taskbay-ray --from-literal=auth_token="$(openssl rand -hex 24)"
# The claims `taskbay-state` (a block volume) and `taskbay-tasks` are yours to make.
# A new worker has no images, so give the engines a registry mirror nearby. Ray does not count disk.
# A task with a public network reaches the pod network, unless a network policy forbids it.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: taskbay
spec:
  rayVersion: "2.61.0" # That of the image.
  authOptions: {mode: token, secretName: taskbay-ray}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
          - name: ray
            image: taskbay
            resources:
              limits: {cpu: 4, memory: 16Gi}
  workerGroupSpecs:
    - groupName: sandboxes
      minReplicas: 0
      maxReplicas: 20
      # What the engine beside Ray has to give, not what Ray's own container has.
      rayStartParams: {num-cpus: "60", memory: "240000000000"}
      template:
        spec:
          initContainers:
            - name: engine
              image: docker:dind
              restartPolicy: Always
              args: [dockerd, --host=unix:///run/engine/docker.sock, --group=1000]
              securityContext: {privileged: true}
              startupProbe:
                exec: {command: [docker, --host=unix:///run/engine/docker.sock, info]}
                failureThreshold: 30
              resources:
                limits: {cpu: 60, memory: 230Gi}
              volumeMounts:
                - {name: socket, mountPath: /run/engine}
                - {name: images, mountPath: /var/lib/docker}
          containers:
            - name: ray
              image: taskbay
              env:
                - {name: DOCKER_HOST, value: "unix:///run/engine/docker.sock"}
                - {name: TASKBAY_NODE_SANDBOX, value: docker}
              resources:
                limits: {cpu: 2, memory: 8Gi}
              volumeMounts:
                - {name: socket, mountPath: /run/engine}
          volumes:
            - {name: socket, emptyDir: {}}
            - {name: images, emptyDir: {}}
---
# The server joins as a node with no CPUs, so it gets no sandboxes.
# Servers do not share episodes: to scale, add Deployments and give each client one of them, not replicas.
# Behind a TLS proxy, add its name to --allow-host and set FORWARDED_ALLOW_IPS to its address.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: taskbay
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: taskbay}
  template:
    metadata:
      labels: {app: taskbay}
    spec:
      securityContext: {fsGroup: 1000}
      containers:
        - name: server
          image: taskbay
          command: [sh, -c]
          args:
            - ray start --address "$RAY_ADDRESS" --num-cpus 0 &&
              exec taskbay serve --config /tasks/taskbay.toml --sandbox ray --max-sandboxes 1250
              --http 0.0.0.0:8000 --allow-host taskbay
          env:
            - {name: RAY_ADDRESS, value: "taskbay-head-svc:6379"}
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: taskbay-ray, key: auth_token}
            - name: TASKBAY_TOKEN
              valueFrom:
                secretKeyRef: {name: taskbay, key: token}
          # No liveness probe: a 503 mends itself, and a restart would lose the writes that wait in memory.
          readinessProbe:
            httpGet: {path: /healthz, port: 8000}
          resources:
            limits: {cpu: 2, memory: 8Gi}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tasks, mountPath: /tasks, readOnly: true}
      volumes:
        - {name: state, persistentVolumeClaim: {claimName: taskbay-state}}
        - {name: tasks, persistentVolumeClaim: {claimName: taskbay-tasks}}
---
apiVersion: v1
kind: Service
metadata:
  name: taskbay
spec:
  selector: {app: taskbay}
  ports: [{port: 8000}]
