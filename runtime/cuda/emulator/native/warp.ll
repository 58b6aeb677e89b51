; The instructions by which lanes exchange registers: shuffles and ldmatrix. Each lane offers up to 16 bytes.

define internal void @publish() {
  call void @llvm.memcpy(ptr $received, ptr $offered, i64 512, i1 false)
  ret void
}

define internal void @exchange(<4 x i32> %words) alwaysinline {
  %lane = call i64 @lane()
  %at = getelementptr <4 x i32>, ptr $offered, i64 %lane
  store <4 x i32> %words, ptr %at, align 4
  call void @meet_warp(ptr @publish)
  ret void
}

define i32 @gpu.nvvm.shfl.sync.idx.i32(i32 %members, i32 %word, i32 %source, i32 %clamp) {
  %words = insertelement <4 x i32> zeroinitializer, i32 %word, i64 0
  call void @exchange(<4 x i32> %words)
  %lane = and i32 %source, 31
  %at = getelementptr <4 x i32>, ptr $received, i32 %lane
  %result = load i32, ptr %at
  ret i32 %result
}

define i32 @gpu.nvvm.shfl.sync.bfly.i32(i32 %members, i32 %word, i32 %bits, i32 %clamp) {
  %thread = call i32 @register(ptr $thread)
  %source = xor i32 %thread, %bits
  %result = tail call i32 @gpu.nvvm.shfl.sync.idx.i32(i32 %members, i32 %word, i32 %source, i32 %clamp)
  ret i32 %result
}

; Lane l gets elements 2 (l % 4) and the next of row l / 4 of the matrix or, if transposed, of that column.
define internal i32 @matrix_word(i64 %matrix, i1 %is_transposed) alwaysinline {
  %lane = call i64 @lane()
  %group = lshr i64 %lane, 2
  %member = and i64 %lane, 3
  %first = shl i64 %member, 1
  %row = select i1 %is_transposed, i64 %first, i64 %group
  %column = select i1 %is_transposed, i64 %group, i64 %first
  %step = select i1 %is_transposed, i64 8, i64 1
  %low_at = getelementptr [8 x [8 x i16]], ptr $received, i64 %matrix, i64 %row, i64 %column
  %high_at = getelementptr i16, ptr %low_at, i64 %step
  %low = load i16, ptr %low_at
  %high = load i16, ptr %high_at
  %with_low = insertelement <2 x i16> poison, i16 %low, i64 0
  %pair = insertelement <2 x i16> %with_low, i16 %high, i64 1
  %word = bitcast <2 x i16> %pair to i32
  ret i32 %word
}

%Two = type { i32, i32 }
%Four = type { i32, i32, i32, i32 }

; Only 8 lanes for each matrix give a row, but sm_75 needs valid addresses from the others too.
define internal %Four @load_matrices(ptr addrspace(3) %row, i64 %count, i1 %is_transposed) alwaysinline {
entry:
  %tagged = ptrtoint ptr addrspace(3) %row to i64
  %host = call ptr @locate_shared(i64 %tagged, i64 16, i64 16, i1 false)
  %lane = call i64 @lane()
  %matrix = lshr i64 %lane, 3
  %gives_row = icmp ult i64 %matrix, %count
  br i1 %gives_row, label %read, label %meet
read:
  %site = load i64, ptr $site
  call ptr @access_shared(i64 %tagged, i64 16, i64 16, i1 false, i64 %site)
  br label %meet
meet:
  %words = load <4 x i32>, ptr %host
  call void @exchange(<4 x i32> %words)
  %word0 = call i32 @matrix_word(i64 0, i1 %is_transposed)
  %word1 = call i32 @matrix_word(i64 1, i1 %is_transposed)
  %word2 = call i32 @matrix_word(i64 2, i1 %is_transposed)
  %word3 = call i32 @matrix_word(i64 3, i1 %is_transposed)
  %with0 = insertvalue %Four poison, i32 %word0, 0
  %with1 = insertvalue %Four %with0, i32 %word1, 1
  %with2 = insertvalue %Four %with1, i32 %word2, 2
  %all = insertvalue %Four %with2, i32 %word3, 3
  ret %Four %all
}

define internal %Two @load_two(ptr addrspace(3) %row, i1 %is_transposed) alwaysinline {
  %all = call %Four @load_matrices(ptr addrspace(3) %row, i64 2, i1 %is_transposed)
  %word0 = extractvalue %Four %all, 0
  %word1 = extractvalue %Four %all, 1
  %with0 = insertvalue %Two poison, i32 %word0, 0
  %both = insertvalue %Two %with0, i32 %word1, 1
  ret %Two %both
}

define i32 @gpu.nvvm.ldmatrix.sync.aligned.m8n8.x1.b16.p3(ptr addrspace(3) %row) {
  %all = call %Four @load_matrices(ptr addrspace(3) %row, i64 1, i1 false)
  %word = extractvalue %Four %all, 0
  ret i32 %word
}

define %Two @gpu.nvvm.ldmatrix.sync.aligned.m8n8.x2.b16.p3(ptr addrspace(3) %row) {
  %both = call %Two @load_two(ptr addrspace(3) %row, i1 false)
  ret %Two %both
}

define %Four @gpu.nvvm.ldmatrix.sync.aligned.m8n8.x4.b16.p3(ptr addrspace(3) %row) {
  %all = call %Four @load_matrices(ptr addrspace(3) %row, i64 4, i1 false)
  ret %Four %all
}

define i32 @gpu.nvvm.ldmatrix.sync.aligned.m8n8.x1.trans.b16.p3(ptr addrspace(3) %row) {
  %all = call %Four @load_matrices(ptr addrspace(3) %row, i64 1, i1 true)
  %word = extractvalue %Four %all, 0
  ret i32 %word
}

define %Two @gpu.nvvm.ldmatrix.sync.aligned.m8n8.x2.trans.b16.p3(ptr addrspace(3) %row) {
  %both = call %Two @load_two(ptr addrspace(3) %row, i1 true)
  ret %Two %both
}

define %Four @gpu.nvvm.ldmatrix.sync.aligned.m8n8.x4.trans.b16.p3(ptr addrspace(3) %row) {
  %all = call %Four @load_matrices(ptr addrspace(3) %row, i64 4, i1 true)
  ret %Four %all
}
