// A tiny SVSM for host_rules.rs, at 0x4000 in an identity map. RBX says which case it runs. It has
// no IDT, so any exception is a triple fault. Its answer is the code with which it ends the VM.

.pushsection .rodata.host_rules, "a"
.set GHCB, 0x200000
.set DOORBELL, 0x201000
.set GUEST_VMSA, 0x6000
.set SPARE_VMSA, 0x7000
.set DATA, 0x8000
.set SHARED_FLASH, 0x400000
.set SHARED_RAM, 0x600000 + DATA

// Leaves SW_EXITINFO1, which is 0 for success, in EAX.
.macro request code, info_1, info_2=0, rax=0, rcx=0
    mov edi, \code
    mov rsi, \info_1
    mov edx, \info_2
    mov eax, \rax
    mov ecx, \rcx
    call .Lrequest
.endm

.macro adjust page, attributes
    mov eax, \page
    xor ecx, ecx
    mov edx, \attributes
    rmpadjust
.endm

.global host_rules_start
host_rules_start:
    mov eax, GHCB + 0x12
    call .Lmsr_request
    .irp page, 0x1000, 0x2000, 0x3000, 0x4000, DATA
    adjust \page, 0xf01
    .endr
    adjust GUEST_VMSA, 0x10101
    request 0x80000013, 0x10000, GUEST_VMSA, 1
    mov ebp, eax
    .irp case, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9
    cmp ebx, \case
    je .Lcase_\case
    .endr

// Takes the guest's rights to a page, then flushes fully (0), with no TLBSYNC (1), not at all (2),
// with one TLBSYNC (8), or only one address (9).
.Lcase_0:
.Lcase_1:
.Lcase_2:
.Lcase_8:
.Lcase_9:
    adjust DATA, 1
    cmp ebx, 2
    je .Lrun_guest
    mov eax, 0xc
    cmp ebx, 9
    jne 1f
    mov eax, DATA + 0xd
1:  xor edx, edx
    invlpgb
    cmp ebx, 1
    je .Lrun_guest
    tlbsync
    cmp ebx, 8
    je .Lrun_guest
    tlbsync
.Lcase_6:
.Lcase_7:
.Lrun_guest:
    request 0x80000018, 1
    ud2

// Answers with the value that DR7 kept.
.Lcase_3:
    mov eax, 0x500
    mov dr7, rax
    mov rbp, dr7
    shr ebp, 8
    jmp .Lanswer

// Answers with two bits for each AP creation: the one above, one for its own VMPL0, and one that
// gives VMPL1 other features.
.Lcase_4:
    adjust SPARE_VMSA, 0x10001
    request 0x80000013, 0, SPARE_VMSA, 9
    lea ebp, [rax + 4 * rbp]
    request 0x80000013, 0x10000, GUEST_VMSA, 0x21
    lea ebp, [rax + 4 * rbp]
    jmp .Lanswer

// Sends itself an IPI by the GHCB's own request, and answers with the vector in the doorbell. A
// signal that is already outstanding keeps the #HV away.
.Lcase_5:
    mov word ptr [DOORBELL], 0x8000
    request 0x80000014, 1, DOORBELL
    request 0x7c, 1, 0, 0xfee00d00, 0x1b
    request 0x7c, 1, 0, 0x1ff, 0x80f
    request 0x80000015, 0x40051
    movzx ebp, byte ptr [DOORBELL]

.Lanswer:
    shl ebp, 16
    lea eax, [rbp + 0xf100]
.Lmsr_request:
    mov ecx, 0xc0010130
    xor edx, edx
    wrmsr
    rep vmmcall
    ret

.Lrequest:
    mov [GHCB + 0x1f8], rax
    mov [GHCB + 0x308], rcx
    mov qword ptr [GHCB + 0x310], 0
    mov [GHCB + 0x390], rdi
    mov [GHCB + 0x398], rsi
    mov [GHCB + 0x3a0], rdx
    mov qword ptr [GHCB + 0x3f0], -1
    mov qword ptr [GHCB + 0x3f8], -1
    mov eax, GHCB
    call .Lmsr_request
    mov eax, [GHCB + 0x398]
    ret

// VMPL1 starts here. In two cases it reads a private page through a shared mapping.
.org 0x800
    mov eax, SHARED_FLASH
    cmp ebx, 6
    je 1f
    mov eax, SHARED_RAM
    cmp ebx, 7
    jne 2f
1:  mov eax, [rax]
2:
    mov ebp, 0x77
    jmp .Lanswer
.org 0x1000
.popsection
