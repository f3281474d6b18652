package io.tenantry.internal;

import java.lang.ref.Cleaner;
import java.lang.ref.Reference;
import java.util.Map;
import java.util.function.LongConsumer;
import java.util.function.LongFunction;

/** A native object. It is freed by {@link #close}, or else once it is unreachable. */
public final class Handle implements AutoCloseable {
  private static final Cleaner CLEANER = Cleaner.create();

  private final long number;
  private final Cleaner.Cleanable cleanable;

  public Handle(long number) {
    this.number = number;
    this.cleanable = CLEANER.register(this, () -> Native.free(number));
  }

  /** Opens an identity directory. */
  public static Handle node(String dir, Map<String, String> options) {
    return new Handle(
        Native.nodeOpen(
            dir, options.keySet().toArray(new String[0]), options.values().toArray(new String[0])));
  }

  /** Makes a native call, which throws {@link IllegalStateException} after {@link #close}. */
  public <T> T call(LongFunction<T> call) {
    try {
      return call.apply(number);
    } finally {
      Reference.reachabilityFence(this);
    }
  }

  /** Like {@link #call}, with no result. */
  public void run(LongConsumer call) {
    try {
      call.accept(number);
    } finally {
      Reference.reachabilityFence(this);
    }
  }

  @Override
  public void close() {
    cleanable.clean();
  }
}
