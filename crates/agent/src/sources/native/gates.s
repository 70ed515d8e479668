// The gates that gates.rs describes. Names in braces are given there.
// In both gates, rsi is the thread, rcx its top frame, and rdi the height of the call at hand.

.macro save register
    push \register
    .cfi_adjust_cfa_offset 8
.endm

.macro restore register
    pop \register
    .cfi_adjust_cfa_offset -8
.endm

// Saves the scratch registers and the flags, in 64 bytes of stack.
// The flags go by way of ah and al, which is far quicker than pushf and popf.
.macro save_scratch
    .irp register, rax, rcx, rdx, rsi, rdi, r8, r9
    save \register
    .endr
    seto al
    lahf
    save rax
.endm

.macro restore_scratch
    restore rax
    add al, 0x7f
    sahf
    .irp register, r9, r8, rdi, rsi, rdx, rcx, rax
    restore \register
    .endr
.endm

.macro load_thread register
    mov \register, qword ptr fs:0
    add \register, qword ptr [rip + lanescope_thread@GOTTPOFF]
.endm

// Keeps signal handlers off the first stream and the first stack of frames. rdi comes as an address.
.macro reserve
    mov [rsi + {writing_at}], rdi
    mov byte ptr [rsi + {busy}], 1
    sub rdi, [rsi + {stack_top}]
    mov rcx, [rsi + {top}]
.endm

.macro release
    mov byte ptr [rsi + {busy}], 0
    mov qword ptr [rsi + {writing_at}], 0
.endm

// Writes an event of the stored site in r8, or writes nothing and jumps. Changes rax, rdx and r8.
.macro write_event tag, failed
    mov rax, r8
    shr rax, 32
    not eax
    cmp eax, [rip + {generation}]
    jne \failed
    cmp byte ptr [rip + {uses_counter}], 0
    je \failed
    mov eax, [rsi + {len}]
    cmp eax, [rsi + {capacity}]
    jae \failed
    rdtsc
    shl rdx, 32
    or rdx, rax
    mov rax, rdx
    sub rax, [rsi + {last_time}]
    cmp rax, 0x7fffffff
    ja \failed
    mov [rsi + {last_time}], rdx
    shl rax, 32
    lea edx, [r8 * 4 + \tag]
    or rax, rdx
    mov edx, [rsi + {len}]
    mov r8, [rsi + {words}]
    mov [r8 + rdx * 8], rax
    inc edx
    mov [rsi + {len}], edx
    mov r8, [rsi + {published}]
    mov [r8], edx
.endm

.macro begin_gate name
    .balign 64
    .globl \name
    .hidden \name
    .type \name, @function
\name:
    .cfi_startproc
.endm

.pushsection .text.lanescope_gates, "ax", @progbits

// Goes on to the function's moved instructions, whose address takes the function's place on the
// stack. If the call is to return through a stub, the stub's address takes the return address's
// place, and the stub makes the call.
begin_gate lanescope_entry_gate
    .cfi_def_cfa_offset 16
    save_scratch
    load_thread rsi
    movzx eax, byte ptr [rip + {paused}]
    or al, [rsi + {muted}]
    jnz .Lgo_on
    mov rcx, [rsp + 64]
    mov ecx, [rcx + {function_site}]
    cmp ecx, {throttled_sites}
    jae .Lnot_throttled
    lea rdx, [rip + {throttled}]
    cmp byte ptr [rdx + rcx], 0
    jne .Lthrottled
.Lnot_throttled:
    mov al, [rsi + {busy}]
    or eax, [rsi + {hidden_calls}]
    jnz .Lenter_slowly
    lea rdi, [rsp + 72]
    reserve
    cmp rcx, [rsi + {last_frame}]
    jae .Lrelease_and_enter_slowly

    mov r8, [rsp + 72]
    lea r9, [rip + lanescope_stubs]
    mov rax, r8
    sub rax, r9
    cmp rax, {pool_bytes}
    jb .Ltail_call
    cmp rdi, [rcx]
    jae .Lrelease_and_enter_slowly
    mov rax, r8
    shr rax, 19
    imul eax, eax, {hash_factor}
    mov rdx, r8
    shr rdx, 2
    add eax, edx
    and eax, {stub_mask}
    lea rdx, [rip + {return_addresses}]
.Lsearch:
    cmp r8, [rdx + rax * 8]
    jne .Lsearch_on
    shl eax, 4
    add r9, rax

// r9 is the stub, or 0 after a tail call.
.Lpush_frame:
    mov rax, [rsp + 64]
    mov r8, [rax + {function_site}]
    add rcx, {frame}
    mov [rcx], rdi
    mov [rcx + {frame_site}], r8
    mov qword ptr [rcx + {frame_function}], 0
    write_event {enter_tag}, .Lrelease_and_enter_slowly
    mov [rsi + {top}], rcx
    release
    test r9, r9
    jz .Lgo_on
    mov [rsp + 72], r9

.Lgo_on_through_stub:
    mov rax, [rsp + 64]
    mov rax, [rax + {function_body}]
    mov [rsp + 64], rax
    .cfi_remember_state
    restore_scratch
    lea rsp, [rsp + 16]
    .cfi_def_cfa_offset 0
    jmp qword ptr [rsp - 8]
    .cfi_restore_state

// A throttled call is not recorded, unless its site is one that a forked child has inherited.
.Lthrottled:
    mov rcx, [rsp + 64]
    mov ecx, [rcx + {function_site} + 4]
    not ecx
    cmp ecx, [rip + {generation}]
    je .Lgo_on
    jmp .Lnot_throttled

.Lsearch_on:
    inc eax
    cmp qword ptr [rdx + rax * 8 - 8], 0
    jne .Lsearch
    jmp .Lrelease_and_enter_slowly

.Ltail_call:
    xor r9d, r9d
    cmp rdi, [rcx]
    jne .Lrelease_and_enter_slowly
    cmp rdi, [rcx - ({max_tail_calls} - 1) * {frame}]
    jne .Lpush_frame
    mov r8, [rcx + {frame_site}]
    write_event {exit_tag}, .Lrelease_and_enter_slowly
    sub rcx, {frame}
    mov [rsi + {top}], rcx
    jmp .Lpush_frame

.Lrelease_and_enter_slowly:
    release
.Lenter_slowly:
    lea rdi, [rsp + 64]
    lea rsi, [rip + {enter_slowly}]
    call lanescope_on_side_stack
    test al, al
    jnz .Lgo_on_through_stub

.Lgo_on:
    mov rax, [rsp + 64]
    mov rax, [rax + {function_body}]
    mov [rsp + 64], rax
    restore_scratch
    lea rsp, [rsp + 8]
    .cfi_def_cfa_offset 8
    jmp qword ptr [rsp - 8]
    .cfi_endproc

// A stub jumps here, with the real return address where the function had it. This ends the call,
// and those that led to it by tail calls.
begin_gate lanescope_exit_gate
    save_scratch
    load_thread rsi
    cmp byte ptr [rsi + {busy}], 0
    jne .Lexit_slowly
    lea rdi, [rsp + 64]
    reserve
    test rcx, rcx
    jz .Lrelease_and_exit_slowly
    cmp rdi, [rcx]
    jne .Lrelease_and_exit_slowly
.Lpop_frame:
    mov r8, [rcx + {frame_site}]
    write_event {exit_tag}, .Lrelease_and_exit_slowly
    sub rcx, {frame}
    mov [rsi + {top}], rcx
    cmp rdi, [rcx]
    je .Lpop_frame
    release
.Lreturn:
    .cfi_remember_state
    restore_scratch
    ret
    .cfi_restore_state

.Lrelease_and_exit_slowly:
    release
.Lexit_slowly:
    lea rdi, [rsp + 64]
    lea rsi, [rip + {exit_slowly}]
    call lanescope_on_side_stack
    jmp .Lreturn
    .cfi_endproc

.popsection
.irp name, save, restore, save_scratch, restore_scratch, load_thread, reserve, release, write_event, begin_gate
.purgem \name
.endr
