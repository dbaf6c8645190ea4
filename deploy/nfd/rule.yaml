# For nodes of your own making in a cluster that has Node Feature Discovery. Intel's rule wants launch
# control in CPUID, which nsgx hides. The agent announces the EPC.
apiVersion: nfd.k8s-sigs.io/v1alpha1
kind: NodeFeatureRule
metadata:
  name: nsgx
spec:
  rules:
    - name: nsgx
      labels:
        feature.node.kubernetes.io/nsgx: "true"
        intel.feature.node.kubernetes.io/sgx: "true"
      matchFeatures:
        - feature: kernel.loadedmodule
          matchExpressions:
            nsgx: {op: Exists}
