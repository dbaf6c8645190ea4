apiVersion: v1
kind: Namespace
metadata:
  name: nsgx-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nsgx-node
  namespace: nsgx-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nsgx-node
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nsgx-node
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nsgx-node}
subjects:
  - {kind: ServiceAccount, name: nsgx-node, namespace: nsgx-system}
---
# A role can't say "its own node". A node's status has a copy of its metadata, which a patch can change.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nsgx-node
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == 'system:serviceaccount:nsgx-system:nsgx-node'
  validations:
    - expression: >-
        request.userInfo.extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
      message: the agent may change only the node that it runs on
    - expression: >-
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?annotations == oldObject.metadata.?annotations
      message: the agent may not change labels or annotations
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nsgx-node
spec:
  policyName: nsgx-node
  validationActions: [Deny]
