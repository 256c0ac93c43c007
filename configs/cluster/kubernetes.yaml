# Trains on all GPUs of two pods. Set the image, the command and the volume, and then:
#   kubectl create secret generic dtrain --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: dtrain
spec:
  clusterIP: None                  # Gives pod 0 the name dtrain-0.dtrain.
  publishNotReadyAddresses: true
  selector: {job-name: dtrain}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: dtrain
spec:
  completionMode: Indexed          # A pod's index is its node rank.
  completions: 2
  parallelism: 2
  backoffLimit: 6                  # Each pod that is lost or fails counts.
  # No podFailurePolicy: with one, a pod is replaced only once its node confirms its end, which a dead node never does.
  template:
    spec:
      subdomain: dtrain
      restartPolicy: Never
      terminationGracePeriodSeconds: 45    # Longer than --shutdown-timeout.
      tolerations:                 # Give up on a dead node after 30 s, and not after 300.
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      containers:
        - name: trainer
          image: your-image
          command: [dtrain, launch, --nnodes=2, --master-addr=dtrain-0.dtrain, --nproc-per-node=auto,
                    --max-restarts=3, --metrics-port=9400, --rdzv-id=$(JOB_UID), --rdzv-conf=once=true, job.yaml]
          workingDir: /workspace
          env:
            - name: DTRAIN_TOKEN
              valueFrom: {secretKeyRef: {name: dtrain, key: token}}
            - name: JOB_UID        # With once=true, a pod that replaces one of a job that has ended runs nothing.
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}}
            - {name: XDG_STATE_HOME, value: /workspace/.state}    # The reports, and the record of that end.
          ports:
            - {name: metrics, containerPort: 9400}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: workspace, mountPath: /workspace}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: workspace          # Shared by the pods, so that any of them can resume from the checkpoints.
          persistentVolumeClaim: {claimName: your-claim}
        - name: shm
          emptyDir: {medium: Memory}
