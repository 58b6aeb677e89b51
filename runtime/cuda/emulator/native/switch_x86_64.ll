; Leaves this stack's pointer at `from`, and goes on with the stack whose pointer is at `to`.
define void @switch(ptr %from, ptr %to) naked noinline {
  call void asm sideeffect "
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi); mov (%rsi), %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret", "~{memory}"()
  unreachable
}
