# FUSE, with privilege separation. Kubernetes opens /dev/fuse only to a privileged container or
# through a device plugin; with a plugin, ask for the capabilities of compose.fuse.yaml instead.
#   kubectl create secret generic computerd --from-literal=secret=$(openssl rand -hex 16)
apiVersion: v1
kind: Pod
metadata:
  name: computerd
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  # STOP_GRACE_MS, and 15 s for the daemon's own stop.
  terminationGracePeriodSeconds: 20
  containers:
    - name: computerd
      image: computerd:latest
      imagePullPolicy: IfNotPresent
      env:
        - { name: FUSE_MOUNT, value: fuse }
        - { name: STATE_DIR, value: /var/lib/computerd }
        - name: RPC_CLIENT_SECRET
          valueFrom:
            secretKeyRef: { name: computerd, key: secret }
      ports:
        - containerPort: 8080
      readinessProbe:
        httpGet: { path: /health, port: 8080 }
      securityContext:
        privileged: true
        readOnlyRootFilesystem: true
      volumeMounts:
        - { name: workspace, mountPath: /workspace }
        - { name: state, mountPath: /var/lib/computerd }
        - { name: tmp, mountPath: /tmp }
  volumes:
    - { name: workspace, emptyDir: {} }
    - { name: state, emptyDir: {} }
    - { name: tmp, emptyDir: {} }
