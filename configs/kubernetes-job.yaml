# A sweep over 2 nodes of 8 GPUs. Put your own registry in the image's name, and set the volume claim. Then, in a
# checkout of collbench, which has the Dockerfile:
#
#   docker build -t registry.example.com/collbench:latest . && docker push registry.example.com/collbench:latest
#   kubectl create secret generic collbench --from-literal=token="$(head -c 16 /dev/urandom | base64)"
#   kubectl apply -f configs/kubernetes-job.yaml
#
# For more nodes, change completions, parallelism and --world together. If a pod fails, all end, and their
# replacements go on where the run stopped.
apiVersion: v1
kind: Service
metadata:
  name: collbench
spec:
  # It only gives each pod a name.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: collbench
---
apiVersion: batch/v1
kind: Job
metadata:
  name: collbench
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # Each attempt fails every pod, so this allows two more attempts.
  backoffLimit: 4
  template:
    spec:
      subdomain: collbench
      restartPolicy: Never
      containers:
        - name: collbench
          image: registry.example.com/collbench:latest
          command: [collbench, sweep]
          args:
            - --rendezvous=collbench-0.collbench:29400
            - --rank=$(INDEX)
            - --world=2
            - --join-timeout=20m
            - --engine=nccl
            - --require=cuda
            - --out=/results/sweep
            - --resume
          env:
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: COLLBENCH_TOKEN
              valueFrom:
                secretKeyRef: {name: collbench, key: token}
          resources:
            limits:
              nvidia.com/gpu: 8
          securityContext:
            capabilities:
              # RDMA locks memory.
              add: [IPC_LOCK]
          volumeMounts:
            - {name: results, mountPath: /results}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # Only pod 0 writes to it, but every pod mounts it, so the claim must allow ReadWriteMany.
        - name: results
          persistentVolumeClaim: {claimName: collbench-results}
        # NCCL needs more than the default of 64 MiB.
        - name: shm
          emptyDir: {medium: Memory}
