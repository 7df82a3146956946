# The shim, within the "restricted" Pod Security Standard, and so without privilege separation.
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
        - { name: FUSE_MOUNT, value: shim }
        - { name: STATE_DIR, value: /var/lib/computerd }
        - name: RPC_CLIENT_SECRET
          valueFrom:
            secretKeyRef: { name: computerd, key: secret }
      ports:
        - containerPort: 8080
      readinessProbe:
        httpGet: { path: /health, port: 8080 }
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
        seccompProfile: { type: RuntimeDefault }
      volumeMounts:
        - { name: workspace, mountPath: /workspace }
        - { name: state, mountPath: /var/lib/computerd }
        - { name: tmp, mountPath: /tmp }
  volumes:
    - { name: workspace, emptyDir: {} }
    - { name: state, emptyDir: {} }
    - { name: tmp, emptyDir: {} }
