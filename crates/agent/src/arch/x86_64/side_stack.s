// Calls rsi with rdi on the side stack, and returns its al; or 0 if there is no memory for the stack.
// It changes only the flags, rax, rcx, rdx, rsi, rdi, r8 and r9. side_stack.rs gives the names in braces.

.pushsection .text.lanescope_side_stack, "ax", @progbits
    .balign 64
    .globl lanescope_on_side_stack
    .hidden lanescope_on_side_stack
    .type lanescope_on_side_stack, @function
lanescope_on_side_stack:
    .cfi_startproc
    push rbp
    .cfi_adjust_cfa_offset 8
    .cfi_offset rbp, -16
    mov rbp, rsp
    .cfi_def_cfa_register rbp
    push rbx
    .cfi_offset rbx, -24
    .irp register, r10, r11, rsi, rdi, -1
    push \register
    .endr
    call .Lswap_signal_mask
    mov rbx, qword ptr fs:0
    add rbx, qword ptr [rip + lanescope_thread@GOTTPOFF]
    mov rax, [rbx + {base}]
    test rax, rax
    jnz .Lswitch
    xor edi, edi
    mov esi, {bytes}
    mov edx, {protection}
    mov r10d, {map_flags}
    mov r8, -1
    xor r9d, r9d
    mov eax, {mmap}
    syscall
    test rax, rax
    js .Lno_memory
    mov [rbx + {base}], rax
.Lswitch:
    lea rsp, [rax + {bytes} - {state_bytes}]
    mov eax, {state_mask}
    xor edx, edx
    xsave64 [rsp]
    or byte ptr [rbx + {muted}], {in_agent}
    mov rdi, [rbp - 40]
    call qword ptr [rbp - 32]
    and byte ptr [rbx + {muted}], ~{in_agent}
    mov ebx, eax
    mov eax, {state_mask}
    xor edx, edx
    xrstor64 [rsp]
    lea rsp, [rbp - 48]
.Lswitch_back:
    call .Lswap_signal_mask
    mov eax, ebx
    mov rbx, [rbp - 8]
    mov r10, [rbp - 16]
    mov r11, [rbp - 24]
    .cfi_remember_state
    leave
    .cfi_def_cfa rsp, 8
    .cfi_same_value rbp
    .cfi_same_value rbx
    ret
    .cfi_restore_state
.Lno_memory:
    lock inc qword ptr [rip + {failures}]
    xor ebx, ebx
    jmp .Lswitch_back
    .cfi_endproc

// Swaps the signal mask with the word above the return address. This is a raw system call because
// the C library would not block the signal that cancels a thread.
.Lswap_signal_mask:
    .cfi_startproc
    mov edi, {set_mask}
    lea rsi, [rsp + 8]
    mov rdx, rsi
    mov r10d, 8
    mov eax, {sigprocmask}
    syscall
    ret
    .cfi_endproc

.popsection
